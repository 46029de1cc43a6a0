"""Walks from the model's outputs to its parameters, to find those that can take the fast way.

The graph is read anew before every measured backward pass, and no values but those of indices are
looked at. So no zero or lucky weight can hide that rows are mixed.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

from floodingx_ext._monitor import foreign, kernels
from floodingx_ext._monitor.collector import Key
from floodingx_ext._monitor.forks import VIEWS, Fork, Keys, carried_to, is_a_lookup, obstacle
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import LEAF, Place, Subgraph, kind_of, size_of
from floodingx_ext._monitor.moves import Move, Moves
from floodingx_ext._monitor.rows import Layout
from floodingx_ext._monitor.rules import KEEP_STRIDE, RULES, Rule, by_row, input_stride, node_names
from floodingx_ext._monitor.taps import TAP_NODE, is_ordinary

# How a gradient holds the rows (see Note [Layouts] in rows.py), or the reason why they are mixed.
State: TypeAlias = Layout | str
_REARRANGING = VIEWS | {*node_names("Index IndexSelect Gather")}


@dataclasses.dataclass
class Plan:
    taps: dict[Any, Layout]  # those that have work to do, in items
    forks: dict[Any, Fork]
    beneath: dict[Any, Keys]  # the nodes between the taps or forks and the parameters
    fast: list[str]
    uses: Counter[Key]  # how often each parameter and shared tensor is given parts
    slow: dict[str, str]  # with the reason
    states: dict[Place, State]
    has_guessed: bool  # see Moves
    has_reentrant_checkpoint: bool

    def take_masked_passes(self, reason: str) -> None:
        self.slow = dict.fromkeys(self.fast, reason) | self.slow
        self.taps, self.forks, self.beneath, self.fast, self.uses = {}, {}, {}, [], Counter()


def make_plan(
    entries: Iterable[tuple[Place, State]], forward: Forward, of_a_penalty: Collection[Place] = ()
) -> Plan:
    starts = list(entries)
    if of_a_penalty:
        inside = Subgraph(node for (node, _), _ in starts).nodes
        shared = (own for own in of_a_penalty if own[0] in inside and kind_of(own[0]) != LEAF)
        starts += [(place, "a penalty shares a tensor with the model") for place in shared]
    return _Walk(forward).plan(starts)


class _Walk:
    def __init__(self, forward: Forward):
        self._forward, self._names = forward, forward.watched.names
        self._moves = Moves(forward.batch)
        self._states: dict[Place, State] = {}
        self._taps: dict[Any, Layout] = {}
        self._shared: dict[Any, dict[int, Place]] = defaultdict(dict)  # what each fork feeds
        self._roots: set[Any] = set()  # the nodes of the shared tensors
        self._slow: dict[str, str] = {}
        self._has_reentrant_checkpoint = False

    def plan(self, starts: list[tuple[Place, State]]) -> Plan:
        self._walk(starts)
        graph = Subgraph(self._roots, carried_to)
        self._give_up_on_obstacles(graph)
        leaves = self._fast_leaves(graph)
        beneath = graph.leading_to(leaves)

        def keys(sources: Iterable[tuple[int, Place]]) -> Keys:
            wanted = ((at, own) for at, own in sources if own[0] in leaves or own[0] in beneath)
            return {position: leaves.get(own[0], own) for position, own in wanted}

        carried = {node: keys(enumerate(carried_to(node))) for node in beneath}
        fed = ((node, keys(sources.items())) for node, sources in self._shared.items())
        forks = {node: Fork(self._layouts_of(node), own) for node, own in fed if own}
        uses = Counter(key for own in carried.values() for key in own.values())
        uses.update(key for fork in forks.values() for key in fork.keys.values())
        taps = {}
        for tap, layout in self._taps.items():
            for key in tap.layer.keys:
                if key not in self._slow if type(key) is str else key[0] in beneath:
                    uses[key] += 1
                    taps[tap] = layout
        flags = self._moves.has_guessed, self._has_reentrant_checkpoint
        fast = [key for key in uses if isinstance(key, str)]
        return Plan(taps, forks, carried, fast, uses, self._slow, self._states, *flags)

    def _fast_leaves(self, graph: Subgraph) -> dict[Any, str]:
        named = ((node, self._names.get(key)) for key, node in graph.leaves().items())
        return {node: name for node, name in named if name and name not in self._slow}

    def _layouts_of(self, node: Any) -> dict[int, Layout]:
        states = ((n, self._states.get((node, n))) for n in range(len(node._input_metadata)))
        return {n: state for n, state in states if isinstance(state, Layout)}

    def _give_up_on_obstacles(self, graph: Subgraph) -> None:
        leaves = self._fast_leaves(graph)
        beneath, mixed = graph.leading_to(leaves), list[tuple[Place, State]]()
        mixed += [
            ((own, 0), "it is no plain tensor") for own in leaves if not is_ordinary(own.variable)
        ]
        for node in beneath:
            if layouts := self._layouts_of(node):
                mixed += [((node, n), "it is both shared and used row by row") for n in layouts]
            elif reason := obstacle(node):
                mixed += [(source, reason) for source in node.next_functions]
        for node, sources in self._shared.items():
            wanted = [own for own in sources.values() if own[0] in leaves or own[0] in beneath]
            if wanted and (reason := obstacle(node)):
                mixed += [(source, reason) for source in wanted]
        self._walk(mixed)

    def _walk(self, pending: list[tuple[Place, State]]) -> None:
        states = self._states
        while pending:  # not by recursion: a graph may be thousands of nodes deep
            place, state = pending.pop()
            if (node := place[0]) is None:
                continue
            if (before := states.get(place)) is not None:
                if isinstance(before, str) or (type(state) is Layout and state.agrees_with(before)):
                    continue
                state = state if type(state) is str else "its gradient holds the rows in two orders"
            states[place], kind = state, type(node).__name__
            if kind == LEAF:
                if name := self._names.get(id(node.variable)):
                    self._slow[name] = state if type(state) is str else "no known layer uses it"
            elif kind == TAP_NODE:
                pending += self._through_tap(node, state)
            elif kind in KEEP_STRIDE and type((edge := node.next_functions[0])[0]).__name__ != LEAF:
                pending.append((edge, state))
            else:
                pending += self._through(place, kind, state)

    def _through(self, place: Place, kind: str, state: State) -> list[tuple[Place, State]]:
        (node, output), forward = place, self._forward
        rule = RULES.get(kind) or forward.rules.get(node)
        if rule is None and (name := foreign.function_name(node)):
            if (edges := foreign.handed_on(node, output)) is not None:
                return [(source, state) for _, source in edges]
            self._has_reentrant_checkpoint |= foreign.is_reentrant_checkpoint(node)
            rule = foreign.rule_for(node, name, forward.watched.trust)
            # Also with one class, so that all ranks and steps meet the same refusal.
            if rule is None and kernels.kernel_of(node) is None:
                state = f"{name} may mix the rows of its gradient"
        if isinstance(state, str):
            return [(source, state) for source in node.next_functions]
        sources: list[tuple[Place, State]] = []
        for position, source in enumerate(node.next_functions):
            if source[0] is None:
                continue
            is_leaf = type(source[0]).__name__ == LEAF
            if not is_leaf and (own := self._layout_of_input(place, position, source, rule, state)):
                sources.append((source, own))
            elif self._is_shared(source[0]):
                self._shared[node][position] = source
                self._roots.add(source[0])
            else:
                verb = "mixes" if rule or node in forward.moves else "may mix"
                sources.append((source, f"{kind} {verb} the rows of its gradient"))
        return sources

    def _layout_of_input(
        self, place: Place, position: int, source: Place, rule: Rule | None, layout: Layout
    ) -> Layout | None:
        (node, output), (rows, stride), forward = place, layout, self._forward
        if forward.batch.distinct == 1:
            return layout
        if rule is by_row and forward.provenance.is_of_weights(source[0]):
            return None
        count = rows.distinct
        own = rule and count > 1 and input_stride(rule, node, output, position, stride, count)
        if own:
            return layout if own == stride else Layout(rows, own)
        if (move := forward.moves.get(node)) and move.puts and position == 0:
            return layout  # that of the tensor which is written to
        if kernel := kernels.kernel_of(node):
            vectors = forward.vectors.get(node._sequence_nr(), [])
            if kernel is kernels.PACKED_ATTENTION:
                return kernels.through_packed_attention(node, output, source, vectors, layout)
            move = kernels.move_of(node, kernel, vectors)
        if self._is_shared(source[0]):
            return None
        if move := move or Move.of_a_piece(node, output, position):
            return self._moves.through(move, size_of(*source), layout)
        return layout if count == 1 else None

    def _is_shared(self, node: Any) -> bool:
        """Return whether a tensor is the same for all rows. The answer only chooses the way."""
        while not (kind_of(node) == LEAF or self._forward.provenance.is_of_weights(node)):
            if kind_of(node) not in _REARRANGING:
                return is_a_lookup(node)
            node = node.next_functions[0][0]
        return True

    def _through_tap(self, tap: Any, state: State) -> list[tuple[Place, State]]:
        layer = tap.layer
        by_item = None if isinstance(state, str) else state.in_items(layer.features)
        if by_item is None:
            reason = state if isinstance(state, str) else "a layer mixes the rows of its gradient"
            return [(source, reason) for source in tap.next_functions[1:]]
        self._taps[tap] = by_item
        sources: list[tuple[Place, State]] = []
        if "input" in tap.roles:
            sources.append((tap.next_functions[1], by_item.in_values(layer.input_features)))
        for key in layer.keys:
            if type(key) is tuple and self._is_shared(key[0]):
                self._roots.add(key[0])
            elif type(key) is tuple:
                sources.append((key, "a layer's weight depends on the batch"))
        return sources
