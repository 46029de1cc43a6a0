"""Measures one backward pass: the loop's own runs first, then any masked ones, then the check."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._monitor import masked
from floodingx_ext._monitor.backward import BackwardPass
from floodingx_ext._monitor.check import Received, raise_if_on_host
from floodingx_ext._monitor.collector import Collector
from floodingx_ext._monitor.foreign import hook_name
from floodingx_ext._monitor.forks import Forks
from floodingx_ext._monitor.graph import LEAF, Place, kind_of, shape_of
from floodingx_ext._monitor.hooks import Hooks, Table, holding, tables_on
from floodingx_ext._monitor.products import Products, filled
from floodingx_ext._monitor.seeds import Seeds
from floodingx_ext._monitor.signs import flooding_sign
from floodingx_ext._monitor.step import Step
from floodingx_ext._monitor.watched import Watched


class Measurement:
    """``own_hook`` is the monitor's hook on the outputs' nodes."""

    def __init__(self, backward: BackwardPass, step: Step, own_hook: Callable[..., Any]):
        self._pass, self._step, self._plan = backward, step, backward.plan
        self._forward, self._watched = backward.forward, backward.forward.watched
        self._labels = backward.forward.batch.labels
        self._hooks = Hooks(self._tables_inside(own_hook))
        # Only the pass itself shows whether a hook changes a gradient, and so needs masked passes.
        self._may_repeat = bool(self._plan.slow or self._hooks.tables)
        self._seeds = self._seeds_to_catch()
        self._received = Received(self._watched.parameters, backward.outside.penalised)
        self._products = Products(step.titles)
        self._unheld: list[tuple[str, Any]] = []
        self._sign = flooding_sign(backward.roots, self._forward.provenance) if step.holds else None

    def run(self, seeds: Sequence[Any], loops_pass: Callable[..., None], grad: masked.Grad) -> None:
        """``loops_pass`` takes further options, and ``seeds`` are those of its roots."""
        plan, step = self._plan, self._step
        step.check_room(self._labels, [*plan.slow, *(n for n in plan.fast if plan.uses[n] > 1)])
        hold = self._hold if step.holds else None
        self._collector = collector = Collector(self._labels, plan.uses, self._products, hold)
        try:
            self._watch(collector, seeds, loops_pass)
            with torch.no_grad():
                collector.finish()
                self._follow_changing_hooks()
                penalties = self._penalties_of_the_fast_way()
                if plan.slow:
                    parts = self._masked_parts(grad, penalties)
                    self._products.multiply(filled(parts))
                    self._unheld += parts.items() if step.holds else ()
                self._conclude(penalties, collector.dtypes)
        finally:
            if self._may_repeat:
                self._pass.release()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a pass that a hook or a Function starts inside the loop's."""
        before, self._collector.is_paused = self._collector.is_paused, True
        try:
            yield
        finally:
            self._collector.is_paused = before

    def _watch(self, collector: Collector, seeds: Sequence[Any], run: Callable[..., None]) -> None:
        plan = self._plan
        for tap, layout in plan.taps.items():
            tap.work = collector, layout
        try:
            with (
                self._pass.hidden_gradients_refused(),
                self._hooks.recorded(),
                Forks(plan.forks, plan.beneath, collector).followed(),
                self._received.caught([*plan.fast, *plan.slow]),
                self._seeds.caught(self._pass.losses, seeds),
            ):
                run(**{"retain_graph": True} if self._may_repeat else {})
        finally:
            for tap in plan.taps:
                tap.work = None

    def _hold(self, name: str, parts: Any) -> None:
        if self._hooks.tables:  # a hook may yet void these parts
            self._unheld.append((name, parts))
        else:
            self._step.hold(name, self._labels, parts, self._sign)

    def _conclude(self, penalties: dict[str, Tensor], dtypes: set[torch.dtype]) -> None:
        labels, repeats = self._labels, self._pass.repeats
        while self._unheld:
            name, parts = self._unheld.pop()
            self._step.hold(name, labels, parts, self._sign)
        dtypes |= {parameter.dtype for parameter in self._watched.parameters.values()}
        dtypes |= repeats.dtypes if repeats else set()
        explain = functools.partial(_mismatch, self._watched, self._likely_cause())
        checks = self._received.checks(self._products, penalties, dtypes, explain)
        raise_if_on_host(checks)
        self._step.add_pass(labels, self._products, [*self._pass.doubts, *checks])

    def _tables_inside(self, own_hook: Callable[..., Any]) -> list[Table]:
        forward, backward, parameters = self._forward, self._pass, self._watched.parameters
        tables = [parameters[name]._backward_hooks for name in (*self._plan.fast, *self._plan.slow)]
        for place, table in forward.hooked.items():
            # Flooding's hook is on the loss, and the model need not be walked for that.
            is_of_the_loss = place in backward.outside.penalty_places and not shape_of(*place)
            if not is_of_the_loss and place in backward.inside.fed:
                tables.append(table)
        if forward.has_shown_nodes:
            tables += tables_on(backward.inside.nodes, own_hook)
        return [table for table in tables if table]

    @functools.cached_property
    def _tables_of_the_loss(self) -> dict[Place, Table]:
        """The hooks on those outputs that get their gradient from the loss alone."""
        hooked, fed = self._forward.hooked, self._pass.inside.fed
        return {e: hooked[e] for e in self._pass.entries if e in hooked and e not in fed}

    def _seeds_to_catch(self) -> Seeds:
        if not (self._may_repeat or self._pass.outside.penalised):
            return Seeds({}, {})
        inside = self._pass.inside.nodes
        edges = {
            edge: place
            for edge, place in self._pass.outside.edges.items()
            if edge[0] not in inside and place[0] in inside
            if self._may_repeat or kind_of(place[0]) == LEAF
        }
        return Seeds(edges, self._tables_of_the_loss if self._may_repeat else {})

    def _follow_changing_hooks(self) -> None:
        if not (changing := self._hooks.changing):
            return
        name = hook_name(changing[0].hook)
        if any(trace.communicates for trace in changing):
            raise ValueError(
                f"The hook {name} changes a gradient and communicates with other ranks, which the "
                "monitor never repeats. Do that to .grad after backward instead."
            )
        self._products, self._unheld = Products(self._step.titles), []
        try:
            self._pass.take_masked_passes(f"the hook {name} changes a gradient")
        except ValueError as error:
            raise ValueError(f"The hook {name} changes a gradient. {error}") from None
        self._step.check_room(self._labels, self._plan.slow)

    def _penalties_of_the_fast_way(self) -> dict[str, Tensor]:
        found = self._seeds.found.items()
        leaves = ((id(node.variable), grad) for (node, _), grad in found if kind_of(node) == LEAF)
        named = ((self._watched.names.get(key, ""), grad) for key, grad in leaves)
        return {name: grad for name, grad in named if name in self._plan.uses}

    def _masked_parts(
        self, grad: masked.Grad, penalties: dict[str, Tensor]
    ) -> dict[str, Sequence[Tensor | None]]:
        """Also add the penalty's share of these parameters to ``penalties``."""
        backward, seeds, hooks = self._pass, self._seeds.found, self._hooks
        assert backward.repeats is not None
        parameters = {name: self._watched.parameters[name] for name in self._plan.slow}
        outer = {entry: seeds.pop(entry) for entry in backward.entries if entry in seeds}
        is_half = torch.float16 in backward.repeats.dtypes
        factor = masked.float16_factor(self._received.squares()) if is_half else None
        with (
            masked.failures_explained(self._watched, self._plan.slow),
            hooks.replayed([*hooks.tables, *self._tables_of_the_loss.values()]),
            masked.without_trace(self._forward, backward.repeats.runs_users_code),
        ):
            for key, own in self._pushed_down(grad, seeds, parameters) if seeds else ():
                if isinstance(key, str):
                    penalties[key] = own
                else:
                    outer[key] = outer[key] + own if key in outer else own
            if not outer:
                return {}
            entries, retains = backward.entries, backward.retains
            return masked.masked_parts(grad, outer, entries, parameters, factor, retains)

    def _pushed_down(
        self, grad: masked.Grad, seeds: dict[Place, Tensor], parameters: dict[str, Tensor]
    ) -> list[tuple[Any, Tensor]]:
        """Follow seeds that are no output's to the outputs, and a penalty's to the parameters."""
        entries, hooked = list(self._pass.entries), self._forward.hooked
        with contextlib.ExitStack() as stack:
            for entry in filter(hooked.__contains__, entries):  # the classes' passes run these
                stack.enter_context(holding(hooked[entry]))
            found = masked.pushed_down(grad, seeds, entries, [*parameters.values()])
        pairs = zip([*entries, *parameters], found, strict=True)
        return [(key, own) for key, own in pairs if own is not None]

    def _likely_cause(self) -> str:
        if changing := self._hooks.changing:
            names = " or ".join(dict.fromkeys(hook_name(t.hook) for t in changing))
            return (
                f"The hook {names} probably changes the gradient in a way that is not linear, as "
                "clipping and noise do. Do that to .grad after backward instead."
            )
        if repeated := self._pass.repeats and self._pass.repeats.trusted:
            return (
                f"{' or '.join(repeated)} probably writes over its saved tensors, or its backward "
                'is not linear. If it treats each row on its own, trust it as "rowwise" instead.'
            )
        return (
            "Code that autograd's graph does not show has probably changed it, such as a hook "
            "from C++, a Function that writes to .grad, or a checkpoint that gives other values "
            "when it runs again."
        )


def _mismatch(watched: Watched, cause: str, names: list[str]) -> str:
    return (
        f"The classes' parts of {watched.listed(names)} do not add up to the gradient that was "
        f"received, so this step is not reported. Training is not affected. {cause}"
        f"{watched.advice_to_leave_out(names)}"
    )
