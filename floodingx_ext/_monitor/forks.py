"""Splits a gradient by class where the rows are last apart, and carries the parts to the weights.

A fork is a node whose gradient has its rows apart, and that feeds a tensor which all rows share,
such as ``w`` or ``1 + w``. Hooks in the loop's own pass call the fork and the few nodes beneath it
once for each class. Calling a node fires none of its hooks, and frees none of its tensors.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floodingx_ext._monitor import foreign
from floodingx_ext._monitor.collector import Collector, Key
from floodingx_ext._monitor.graph import Place, kind_of, saved_by, shape_of
from floodingx_ext._monitor.layers import Embedding, Layer
from floodingx_ext._monitor.precision import widened
from floodingx_ext._monitor.rows import Layout
from floodingx_ext._monitor.rules import node_names
from floodingx_ext._monitor.taps import TAP_NODE

Keys = Mapping[int, Key]  # what a node feeds, by the position among its inputs

_SAME_VALUES = node_names("View UnsafeView ReshapeAlias Squeeze Unsqueeze Alias Clone ToCopy")
_HANDING_ON = frozenset([TAP_NODE, *_SAME_VALUES])
VIEWS = frozenset(
    _SAME_VALUES + node_names("T Transpose Permute Expand Select Slice Split SplitWithSizes")
)
# Their nodes leave the sum over a broadcast to autograd, so one call serves all classes.
_ELEMENTWISE = frozenset(node_names("Add Sub Mul Div Addcmul Where"))
_OF_ANY_DTYPE = VIEWS | {*node_names("Add Sub")}
_BROADCASTS = _ELEMENTWISE | {"ExpandBackward0"}


class Fork(NamedTuple):
    layouts: Mapping[int, Layout]  # by the number of the node's result
    keys: Keys


def is_a_lookup(node: Any) -> bool:
    return kind_of(node) == TAP_NODE and isinstance(node.layer, Embedding)


def carried_to(node: Any) -> Sequence[Place]:
    """A tap hands its parts to the layer's own node, but a lookup needs none."""
    sources: Sequence[Place] = node.next_functions
    if kind_of(node) == TAP_NODE:
        return sources[1:] if is_a_lookup(node) else sources[:1]
    return sources


def obstacle(node: Any) -> str | None:
    """Return why a node's work for each class must wait until the loop's pass has ended."""
    kind, results = kind_of(node), node._input_metadata
    if kind == TAP_NODE:
        return None
    if name := foreign.function_name(node):
        return f"{name} uses it"
    if any(record.unpack_hook for record in saved_by(node)):
        return f"{kind} uses it, and a checkpoint or a hook holds that node's tensors"
    # Opposed parts would overflow float16, and those of a sparse table would fill the memory.
    is_narrow = kind not in _OF_ANY_DTYPE and any(own.dtype == torch.float16 for own in results)
    is_sparse = getattr(node, "_saved_sparse", False)
    is_odd = any(own.dtype.is_complex or own.is_nested_tensor for own in results)
    # These may hide a Function, or write over their workspace.
    is_unsafe = node.name() == foreign.IN_PLACE_ON_A_VIEW or kind.startswith(("CudnnRnn", "Miopen"))
    return f"{kind} uses it" if is_narrow or is_sparse or is_odd or is_unsafe else None


def broadcast_layers(node: Any, fork: Fork) -> dict[int, tuple[Layer, Layout]] | None:
    """If the fork only broadcasts its shared tensors over whole items, return each as a bias."""
    if kind_of(node) not in _BROADCASTS or not math.prod(result := shape_of(node, 0)):
        return None
    found = {}
    for position in fork.keys:
        shape = shape_of(*node.next_functions[position])
        own = shape[next((dim for dim, size in enumerate(shape) if size > 1), len(shape)) :]
        layer = Layer(result[len(result) - len(own) :], own, 0)
        if (by_item := fork.layouts[0].in_items(layer.features)) is None:
            return None
        found[position] = layer, by_item
    return found


class Forks:
    def __init__(self, forks: Mapping[Any, Fork], beneath: Mapping[Any, Keys], into: Collector):
        self._forks, self._beneath, self._into = forks, beneath, into

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for work, nodes in (self._split, self._forks), (self._carry, self._beneath):
                for node in nodes:
                    hook = functools.partial(self._into.run, work, node)
                    stack.enter_context(node.register_prehook(hook))
            yield

    def _split(self, node: Any, grads: Sequence[Tensor | None]) -> None:
        fork = self._forks[node]
        given = {n: grad for n in fork.layouts if (grad := grads[n]) is not None}
        self._into.dtypes.update(grad.dtype for grad in given.values())
        if given and (layers := broadcast_layers(node, fork)):
            found = [given[0]] if kind_of(node).startswith("Expand") else _call(node, grads)
            for position, (layer, by_item) in layers.items():
                if (own := found[position]) is not None:
                    self._into.add(fork.keys[position], layer.class_sums(own, by_item))
            return

        def own_grads(place: int) -> dict[int, Tensor]:
            return {n: fork.layouts[n].masked(grad, place) for n, grad in given.items()}

        if given:
            self._repeat(node, len(grads), own_grads, fork.keys)

    def _carry(self, node: Any, grads: Sequence[Tensor | None]) -> None:
        taken = ((n, self._into.take((node, n))) for n in range(len(grads)))
        if not (given := {n: parts for n, parts in taken if parts is not None}):
            return
        kind, keys = kind_of(node), self._beneath[node]
        if is_a_lookup(node):
            node.layer.carry(given[0], self._into)
            return
        if kind in _HANDING_ON:
            source, number = node.next_functions[0]
            return self._into.add(keys[0], given[0].to(source._input_metadata[number].device))
        for n, parts in given.items():
            like = node._input_metadata[n]
            dtype = parts.dtype if kind in _OF_ANY_DTYPE else like.dtype
            given[n] = parts.view(len(parts), *like.shape).to(like.device, dtype)
            self._into.dtypes.add(like.dtype)
        if kind in _ELEMENTWISE:
            return self._carry_at_once(node, given[0], keys)

        def own_grads(place: int) -> dict[int, Tensor]:
            return {n: parts[place] for n, parts in given.items()}

        self._repeat(node, len(grads), own_grads, keys)

    def _carry_at_once(self, node: Any, parts: Tensor, keys: Keys) -> None:
        found = _call(node, [parts])
        for position, key in keys.items():
            if (own := found[position]) is not None:
                shape = shape_of(*node.next_functions[position])
                ones = [1] * (own.ndim - 1 - len(shape))
                self._into.add(key, own.sum_to_size(len(own), *ones, *shape).clone())

    def _repeat(
        self, node: Any, results: int, own_grads: Callable[[int], Mapping[int, Tensor]], keys: Keys
    ) -> None:
        classes, parts = len(self._into.labels), dict[int, Tensor]()
        for place in range(classes):
            found = _call(node, [*map(own_grads(place).get, range(results))])
            for position in keys:
                if (own := found[position]) is None:
                    continue
                if position not in parts:
                    shape = shape_of(*node.next_functions[position])
                    parts[position] = own.new_zeros(classes, *shape, dtype=widened(own.dtype))
                part = parts[position][place]
                part.copy_(own.to(part.dtype).sum_to_size(part.shape))
        for position, own in parts.items():
            self._into.add(keys[position], own)


def _call(node: Any, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    found = node(*grads)
    return found if isinstance(found, tuple) else [found]
