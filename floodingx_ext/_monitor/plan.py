"""Walks from the model's outputs to its parameters, to find those that can take the fast way.

The graph is read anew before every measured backward pass, and none of its values is looked at. So
no zero, mask or lucky permutation can hide that rows are mixed.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from floodingx_ext._monitor import foreign
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import LEAF, Place, kind_of
from floodingx_ext._monitor.rules import KEEP_STRIDE, RULES, by_row, input_stride
from floodingx_ext._monitor.taps import TAP_NODE

# A stride (see Note [Strides] in rows.py), or the reason why the rows are mixed.
State: TypeAlias = int | str


@dataclasses.dataclass
class Plan:
    strides: dict[Any, int]  # of the taps that have work to do
    fast: dict[str, int]  # with the number of their uses
    slow: dict[str, str]  # with the reason
    has_reentrant_checkpoint: bool

    def take_masked_passes(self, reason: str) -> None:
        self.slow = dict.fromkeys(self.fast, reason) | self.slow
        self.fast, self.strides = {}, {}


def stride_of(entry: Place, forward: Forward, axis: int = 0) -> int:
    return math.prod(forward.outputs[entry].shape[axis + 1 :])


def make_plan(starts: Iterable[tuple[Place, State]], forward: Forward, distinct: int) -> Plan:
    """``distinct`` is the number of rows to be told apart."""
    return _Walk(forward, distinct).plan(list(starts))


class _Walk:
    def __init__(self, forward: Forward, distinct: int):
        self._forward, self._distinct = forward, distinct
        self._taps: dict[Any, list[State]] = defaultdict(list)
        self._lookups: dict[Any, None] = {}  # the taps whose expansions take their parts
        self._slow: dict[str, str] = {}
        self._has_reentrant_checkpoint = False

    def plan(self, starts: list[tuple[Place, State]]) -> Plan:
        self._walk(starts)
        for lookup in filter(self._taps.__contains__, self._lookups):
            self._taps[lookup].append("its result is both broadcast and used as it is")
        strides, uses = {}, defaultdict[str, int](int)
        for tap, states in self._taps.items():
            state = _merged(states)
            for name in tap.layer.names:
                if isinstance(state, str):
                    self._slow.setdefault(name, state)
                else:
                    uses[name] += 1
                    strides[tap] = state
        fast = {name: count for name, count in uses.items() if name not in self._slow}
        return Plan(strides, fast, self._slow, self._has_reentrant_checkpoint)

    def _walk(self, pending: list[tuple[Place, State]]) -> None:
        names, seen = self._forward.watched.names, set()
        while pending:  # not by recursion: a graph may be thousands of nodes deep
            place, state = pending.pop()
            node = place[0]
            key = place, state if type(state) is int else None  # one reason is enough
            if node is None or key in seen:
                continue
            seen.add(key)
            kind = type(node).__name__
            if kind in KEEP_STRIDE:
                pending.append((node.next_functions[0], state))
            elif kind == TAP_NODE:
                pending += self._through_tap(node, state)
            elif kind != LEAF:
                pending += self._through(place, kind, state)
            elif name := names.get(id(node.variable)):
                self._slow.setdefault(
                    name, state if type(state) is str else "no known layer uses it"
                )

    def _through(self, place: Place, kind: str, state: State) -> list[tuple[Place, State]]:
        (node, output), forward = place, self._forward
        rule = RULES.get(kind) or forward.rules.get(node)
        if rule is None and (name := foreign.function_name(node)):
            if (edges := foreign.handed_on(node, output)) is not None:
                return [(source, state) for _, source in edges]
            self._has_reentrant_checkpoint |= foreign.is_reentrant_checkpoint(node)
            # Also with one class, so that all ranks and steps meet the same refusal.
            if (rule := foreign.rule_for(node, name, forward.watched.trust)) is None:
                state = f"{name} may mix the rows of its gradient"
        if isinstance(state, str) or self._distinct == 1:
            return [(source, state) for source in node.next_functions]
        sources: list[tuple[Place, State]] = []
        for position, source in enumerate(node.next_functions):
            if source[0] is not None:
                stride = rule and input_stride(rule, node, output, position, state, self._distinct)
                if rule is by_row and forward.provenance.is_of_weights(source[0]):
                    stride = None
                verb = "mixes" if rule else "may mix"
                sources.append((source, stride or f"{kind} {verb} the rows of its gradient"))
        return sources

    def _through_tap(self, tap: Any, state: State) -> list[tuple[Place, State]]:
        layer, inner = tap.layer, state
        if (lookup := layer.spreads) is not None:
            if isinstance(state, str) or self._survives_expansion(tap, state):
                return [(tap.next_functions[0], state)]
            self._lookups[lookup] = None
        if type(state) is int and self._distinct == 1:
            state = layer.features
        elif type(state) is int:
            inner = state // layer.features * layer.input_features
            if state % layer.features:
                state = inner = "a layer mixes the rows of its gradient"
        self._taps[tap].append(state)
        shared = "it is changed before a layer uses it" if type(state) is int else state
        return [
            (source, inner if role == "input" else shared)
            for role, source in zip(tap.roles, tap.next_functions, strict=True)
            if role in ("input", "unwatched")
        ]

    def _survives_expansion(self, tap: Any, stride: int) -> bool:
        """A lookup that has rows of its own takes its parts by itself."""
        place = tap.next_functions[0]
        return all(type(own) is int for _, own in self._through(place, kind_of(place[0]), stride))


def _merged(states: Sequence[State]) -> State:
    """Return what holds for the sum of the gradients that reach a tap."""
    if reasons := [state for state in states if isinstance(state, str)]:
        return reasons[0]
    return states[0] if len(set(states)) == 1 else "its gradient holds the rows in two orders"
