"""A backward pass that the loop has asked for, as its graph shows it before anything has run.

Making one raises every refusal that the graph gives cause for.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from floodingx_ext._monitor import foreign, masked
from floodingx_ext._monitor.axes import check_first_dimensions
from floodingx_ext._monitor.check import Check, raise_if_on_host
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import LEAF, Place, Subgraph, kind_of, place_of, release
from floodingx_ext._monitor.outside import Outside, misplaced, walk_outside
from floodingx_ext._monitor.picked import layout_of_picked
from floodingx_ext._monitor.plan import Plan, make_plan
from floodingx_ext._monitor.rows import Layout


class BackwardPass:
    """``options`` are those of ``torch.autograd.backward``."""

    def __init__(self, forward: Forward, losses: Sequence[Any], options: Mapping[str, Any]):
        self.forward, self.losses, self._options = forward, losses, options
        self.roots = list(map(place_of, losses))
        self._picked: set[Place] = set()
        self.outside, self.entries, self.plan = self._find_entries()
        plan, self.doubts = self.plan, self._doubts_about_picked_lines()
        raise_if_on_host(self.doubts)
        check_first_dimensions(self.entries, plan, forward)
        reached = {*plan.fast, *plan.slow, *self.outside.penalised}
        self._unreached = forward.watched.parameters.keys() - reached
        is_reentrant = plan.has_reentrant_checkpoint or self.outside.has_reentrant_checkpoint
        if is_reentrant and self._unreached:
            raise ValueError(foreign.REENTRANT_ADVICE)
        self._follow_options()
        self.repeats = self._find_repeats() if plan.slow else None

    @functools.cached_property
    def inside(self) -> Subgraph:
        return Subgraph(node for node, _ in self.entries)

    @property
    def retains(self) -> bool:
        asked = self._options["retain_graph"]
        return bool(self._options["create_graph"] if asked is None else asked)

    def take_masked_passes(self, reason: str) -> None:
        self.plan.take_masked_passes(reason)
        self.repeats = self._find_repeats()

    def release(self) -> None:
        """Free what the loop's pass would have, had the monitor not retained its graph."""
        if not self.retains:
            whole, chosen = Subgraph(node for node, _ in self.roots), self._chosen
            release(whole.nodes if chosen is None else whole.leading_to(n for n, _ in chosen))

    @contextlib.contextmanager
    def hidden_gradients_refused(self) -> Iterator[None]:
        watched = self.forward.watched
        before = {name: _grad_state(watched.parameters[name]) for name in self._unreached}
        yield
        if hidden := [n for n in before if _grad_state(watched.parameters[n]) != before[n]]:
            raise ValueError(
                f"{watched.listed(hidden)} got a gradient that autograd's graph does not show, so "
                "the monitor cannot split it by class. A Function or a hook writes to .grad by "
                f"itself: let it return that gradient.{watched.advice_to_leave_out(hidden)}"
            )

    @functools.cached_property
    def _chosen(self) -> list[Place] | None:
        if (inputs := self._options["inputs"]) is None:
            return None
        if isinstance(inputs, (Tensor, GradientEdge)):
            return [place_of(inputs)]
        return list(map(place_of, inputs.values() if isinstance(inputs, Mapping) else inputs))

    def _find_entries(self) -> tuple[Outside, dict[Place, Layout], Plan]:
        """Find how each output that the loss uses holds the rows."""
        forward, own_layout = self.forward, functools.cache(self._own_layout)
        outside = walk_outside(self.roots, forward, own_layout)
        penalties = outside.penalty_places if outside.penalised else ()
        plan = make_plan([(own, own_layout(own)) for own in outside.entries], forward, penalties)

        def layout(place: Place) -> Any:
            """An output that feeds the others, as a router's logits do, has their rows."""
            state = None if plan.has_guessed else plan.states.get(place)
            is_of_the_batch = isinstance(state, Layout) and state.rows is forward.batch
            return own_layout(place) or (state if is_of_the_batch else None)

        if outside.refusal:
            outside = walk_outside(self.roots, forward, layout)
        if outside.refusal:
            raise outside.refusal
        return outside, {entry: layout(entry) for entry in outside.entries}, plan

    def _own_layout(self, place: Place) -> Any:
        forward, output = self.forward, self.forward.outputs[place]
        is_plain = forward.has_rows_first(output)
        if (output.doubt or not is_plain) and (picked := layout_of_picked(place, forward)):
            self._picked.add(place)
            return picked
        return forward.batch.layout_of(output.shape) if is_plain else None

    def _doubts_about_picked_lines(self) -> list[Check]:
        outputs = (self.forward.outputs[own] for own in self.entries if own not in self._picked)
        return [
            Check.of_flag(output.doubt(), str(misplaced(output.shape, self.forward.batch.shape)))
            for output in outputs
            if output.doubt is not None
        ]

    def _follow_options(self) -> None:
        if self._chosen is not None or self._options["create_graph"]:
            self.plan.take_masked_passes("backward was called with inputs or create_graph")
        if self._chosen is not None:
            leaves = {id(node.variable) for node, _ in self._chosen if kind_of(node) == LEAF}
            names = self.forward.watched.among(leaves)
            self.plan.slow = {name: why for name, why in self.plan.slow.items() if name in names}

    def _find_repeats(self) -> foreign.Repeats:
        forward, slow = self.forward, self.plan.slow
        if forward.watched.sharded:
            cause = "FSDP frees the weights in the loop's own pass, so it allows no other."
            raise masked.refusal(forward.watched, slow, cause)
        return foreign.Repeats(self.inside, slow, forward.watched, forward.made_unseen)


def _grad_state(parameter: Tensor) -> tuple[int, int] | None:
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)
