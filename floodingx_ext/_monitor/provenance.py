"""Tells which values of a forward pass come from the weights alone, as a penalty's do.

Autograd's graph cannot tell: it does not show the operands that need no gradient.
"""

import enum
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floodingx_ext._monitor.graph import node_of
from floodingx_ext._monitor.watched import Contents

_MOST_ROOTS = 64
_HOLD_NO_TENSOR = {int, bool, torch.Size, torch.dtype, torch.device}
_HOLD_NO_DATA = {torch.arange, torch.eye, torch.ones, torch.zeros, torch.full, torch.linspace}
# A stranger of a weight's own shape is an anchor or a mask in these. In a product it is an input.
_ELEMENTWISE = re.compile(
    "_*(r?(add|sub|mul|div|pow)|subtract|multiply|divide|truediv|where|masked_fill|maximum|minimum"
    "|lerp|dist|(mse|l1|smooth_l1|huber)_loss)_*"
)


class _Root(enum.Enum):
    """A tensor that no other came from. Whether it is of the batch shows when the model gets it."""

    CONSTANT = enum.auto()  # a buffer, or the result of a call such as torch.ones
    STRANGER = enum.auto()


class Origin(NamedTuple):
    roots: frozenset[tuple[_Root, object]]
    has_weights: bool = False

    @classmethod
    def new(cls, kind: _Root) -> "Origin":
        return cls(frozenset([(kind, object())]))

    @property
    def is_strange(self) -> bool:
        return not self.has_weights and any(kind is _Root.STRANGER for kind, _ in self.roots)


_WEIGHTS = Origin(frozenset(), has_weights=True)


class Provenance:
    """An origin of None means that the tensor depends on data."""

    def __init__(self, contents: Contents):
        self._parameters, self._buffers = contents.parameters, contents.buffers
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Origin | None]] = {}
        self._nodes: dict[Any, frozenset[object]] = {}  # those of the weights, with their roots
        self._batch: set[object] = set()

    def note_batch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if origin := self.origin_of(tensor):
                self._batch |= origin.roots

    def is_of_batch(self, origin: Origin | None) -> bool:
        return origin is None or not self._batch.isdisjoint(origin.roots)

    def is_of_weights(self, node: Any) -> bool:
        return node in self._nodes and self._batch.isdisjoint(self._nodes[node])

    def origin_of(self, tensor: Tensor) -> Origin | None:
        if (known := self._known.get(id(tensor))) and known[0]() is tensor:
            return known[2] if known[1] == _version_of(tensor) else None
        if not isinstance(tensor, torch.nn.Parameter):
            if tensor.requires_grad:
                return None
        elif id(tensor) in self._parameters:
            return _WEIGHTS
        origin = Origin.new(_Root.CONSTANT if id(tensor) in self._buffers else _Root.STRANGER)
        self._remember(tensor, origin)
        return origin

    def follow(self, call: Any, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any) -> None:
        first = args[0] if args else None
        is_data = type(first) is Tensor and first.requires_grad and id(first) not in self._known
        if is_data and type(made) is Tensor and made.requires_grad:
            return  # as most calls do: a tensor that needs a gradient is data unless it is noted
        if type(made) in _HOLD_NO_TENSOR:  # as from asking for a shape
            return
        if results := operands_of([args[0] if call is Tensor.__setitem__ else made], {}):
            origin = self._joined(call, operands_of(args, kwargs))
            for result in results:
                if not isinstance(result, torch.nn.Parameter):
                    self._note(result, origin)

    def _joined(self, call: Any, operands: list[Tensor]) -> Origin | None:
        if not operands:
            return Origin.new(_Root.CONSTANT if call in _HOLD_NO_DATA else _Root.STRANGER)
        origins = [origin for origin in map(self.origin_of, operands) if origin is not None]
        if len(origins) < len(operands):
            return None
        if len(origins) == 1:
            return origins[0]
        pairs = list(zip(operands, origins, strict=True))
        shapes = [t.shape for t, origin in pairs if origin.has_weights and not t.is_nested]
        strangers = [t for t, origin in pairs if origin.is_strange and t.ndim]
        if shapes and strangers:
            is_elementwise = _ELEMENTWISE.fullmatch(getattr(call, "__name__", ""))
            if not is_elementwise or any(t.is_nested or t.shape not in shapes for t in strangers):
                return None
        roots = frozenset().union(*(origin.roots for origin in origins))
        return Origin(roots, bool(shapes)) if len(roots) <= _MOST_ROOTS else None

    def _note(self, result: Tensor, origin: Origin | None) -> None:
        if origin is None and result.requires_grad:
            self._known.pop(id(result), None)
            return
        self._remember(result, origin)
        if origin is not None and (node := node_of(result)) is not None:
            self._nodes[node] = origin.roots

    def _remember(self, tensor: Tensor, origin: Origin | None) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), _version_of(tensor), origin


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def operands_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
