"""Refuses an output whose first dimension only happens to be as long as the batch.

Such an output makes the rows look mixed, so this runs only for a plan that repeats some node.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from floodingx_ext._monitor import foreign
from floodingx_ext._monitor.forks import broadcast_layers
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import LEAF, Place, kind_of, shape_of
from floodingx_ext._monitor.outside import misplaced
from floodingx_ext._monitor.plan import Plan, make_plan
from floodingx_ext._monitor.rows import Layout
from floodingx_ext._monitor.rules import KEEP_STRIDE, RULES, input_stride, node_names
from floodingx_ext._monitor.taps import TAP_NODE

_PRODUCTS = frozenset(node_names("Mm Addmm"))


def check_first_dimensions(layouts: Mapping[Place, Layout], plan: Plan, forward: Forward) -> None:
    batch, size = forward.batch, forward.size
    if batch.distinct != size or size == 1:
        return
    if not plan.slow and all(broadcast_layers(*fork) for fork in plan.forks.items()):
        return
    shapes = {entry: forward.outputs[entry].shape for entry in layouts}
    entries = [
        own for own, layout in layouts.items() if layout.rows is batch and shapes[own][0] == size
    ]
    if entries and all(len(shape) > 2 and shape[1] == size for shape in shapes.values()):
        starts = [(own, Layout(batch, _stride_of(own, forward, axis=1))) for own in entries]
        if make_plan(starts, forward).slow.keys() < plan.slow.keys():
            raise misplaced(shapes[entries[0]], batch.shape)
    sources = {entry: _Source(entry, forward) for entry in entries}
    for entry, source in sources.items():
        if source.is_a_layers_units:
            raise misplaced(shapes[entry], batch.shape)
    for one, other in itertools.combinations(entries, 2):
        if sources[one].contradicts(sources[other]):
            raise ValueError(
                f"The loss uses outputs of the shapes {shapes[one]} and {shapes[other]}, whose "
                "first dimensions come from different dimensions of one layer's result, so they "
                "cannot both be the batch's. Let the model return each with the rows first."
            )


def _stride_of(entry: Place, forward: Forward, axis: int = 0) -> int:
    return math.prod(forward.outputs[entry].shape[axis + 1 :])


class _Source:
    """Where an output's first dimension comes from, whether or not the rows mix on the way."""

    def __init__(self, entry: Place, forward: Forward):
        self._forward = forward
        self._strides: dict[Any, set[int]] = defaultdict(set)  # by tap
        self._meets_units = self._may_be_rows = False
        pending, seen = [(entry, _stride_of(entry, forward))], set()
        while pending:
            if (item := pending.pop()) not in seen and item[0][0] is not None:
                seen.add(item)
                pending += self._sources(*item)

    @property
    def is_a_layers_units(self) -> bool:
        return self._meets_units and not self._may_be_rows

    def contradicts(self, other: "_Source") -> bool:
        shared = self._strides.keys() & other._strides.keys()
        return any(self._strides[tap].isdisjoint(other._strides[tap]) for tap in shared)

    def _sources(self, place: Place, stride: int) -> list[tuple[Place, int]]:
        (node, output), kind = place, kind_of(place[0])
        if kind in KEEP_STRIDE:
            return [(node.next_functions[0], stride)]
        if kind == LEAF or self._forward.provenance.is_of_weights(node):
            return []
        if kind == TAP_NODE:
            return self._sources_of_tap(node, stride)
        if (edges := foreign.handed_on(node, output)) is not None:
            return [(source, stride) for _, source in edges]
        if kind in _PRODUCTS and stride < shape_of(*place)[-1]:
            right = node.next_functions[-1][0]
            if right is None or kind_of(right) == LEAF or self._is_of_weights(right):
                self._meets_units = True
                return []
        rule, sources = RULES.get(kind) or self._forward.rules.get(node), []
        for position, source in enumerate(node.next_functions):
            if source[0] is not None and kind_of(source[0]) != LEAF:
                own = rule and input_stride(
                    rule, node, output, position, stride, self._forward.size
                )
                is_alike = kind not in _PRODUCTS and shape_of(*source) == shape_of(*place)
                if own or (is_alike and position == 0):
                    sources.append((source, own or stride))
        self._may_be_rows |= not sources
        return sources

    def _is_of_weights(self, node: Any) -> bool:
        return kind_of(node) == "TBackward0" or self._forward.provenance.is_of_weights(node)

    def _sources_of_tap(self, tap: Any, stride: int) -> list[tuple[Place, int]]:
        layer = tap.layer
        inputs = [tap.next_functions[1]] if "input" in tap.roles else []
        if stride % layer.features == 0:
            self._may_be_rows = True
            self._strides[tap].add(stride)
            return [(own, stride // layer.features * layer.input_features) for own in inputs]
        if layer.keeps_its_shape:
            self._may_be_rows |= bool(inputs) and inputs[0][0] is None
            return [(own, stride) for own in inputs]
        is_units = stride >= layer.features // layer.item[0]
        self._meets_units |= is_units
        self._may_be_rows |= not is_units
        return []
