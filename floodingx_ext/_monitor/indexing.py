"""Notes the indices of a forward pass, which autograd's graph shows only by unpacking them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import kind_of, node_of
from floodingx_ext._monitor.moves import BASIC, EVERYTHING, Move
from floodingx_ext._monitor.rules import Edge, batch_first, node_names
from floodingx_ext._monitor.taps import Call

_PICKS = frozenset(node_names("Index IndexSelect Gather"))
_PUTS = frozenset(node_names("IndexPut IndexAdd IndexCopy Scatter ScatterAdd"))


class Indexing:
    """Each public method takes the arguments of one of torch's functions, after the function."""

    def __init__(self, forward: Forward):
        self._forward = forward
        self._ranges: dict[int, tuple[Tensor, int]] = {}

    def arange(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        is_count = len(args) == 1 and "step" not in kwargs and "end" not in kwargs
        if is_count and result.dtype == torch.int64 and not result.is_inference():
            self._ranges[id(result)] = result, result._version
        return result

    def index(self, call: Call, tensor: Tensor, index: Any) -> Any:
        result = call(tensor, index)
        is_picked = result is not tensor and kind_of(result.grad_fn) in _PICKS
        move = Move.of(result.grad_fn, tensor.ndim, index) if is_picked else None
        if move and (move.keeps_the_first_dimension or self._takes_a_place_of_each_row(index)):
            self._forward.rules[result.grad_fn] = batch_first
        else:
            self._forward.gathers.note_index(tensor, index, result)
        self._note(result, move)
        return result

    def select(self, call: Call, input: Tensor, dim: Any, index: Tensor, **rest: Any) -> Any:
        result = call(input, dim, index, **rest)
        if input.ndim and dim in (0, -input.ndim):
            self._forward.gathers.note_index(input, index, result)
        if kind_of(result.grad_fn) in _PICKS:
            self._note(
                result, _along(input, dim, index, puts=False, by_value="gather" in call.__name__)
            )
        return result

    def assign(self, call: Call, tensor: Tensor, index: Any, values: Any) -> Any:
        before = node_of(tensor)
        call(tensor, index, values)
        if node_of(tensor) is before:
            return
        if kind_of(tensor.grad_fn) in _PUTS:
            self._note(tensor, Move.of(tensor.grad_fn, tensor.ndim, index, puts=True))
        elif all(type(own) in BASIC for own in (index if type(index) is tuple else [index])):
            self._note_copy(tensor, tensor.detach()[index])

    def copy(self, call: Call, tensor: Tensor, *rest: Any, **options: Any) -> Any:
        before = node_of(tensor)
        result = call(tensor, *rest, **options)
        if tensor._base is not None and node_of(tensor) is not before:
            self._note_copy(tensor, tensor)
        return result

    def put(
        self, call: Call, input: Tensor, dim: Any, index: Tensor, *rest: Any, **options: Any
    ) -> Any:
        result = call(input, dim, index, *rest, **options)
        if kind_of(node_of(result)) in _PUTS:
            self._note(
                result, _along(input, dim, index, puts=True, by_value="scatter" in call.__name__)
            )
        return result

    def masked_select(self, call: Call, input: Tensor, mask: Tensor, **rest: Any) -> Any:
        result = call(input, mask, **rest)
        if input.ndim and len(result) == self._forward.size:
            whole, mask = torch.broadcast_tensors(input.detach(), mask)
            if whole.shape == input.shape:
                self._forward.gathers.note_index(input, mask, result)
        return result

    def cat(self, call: Call, tensors: Any, *rest: Any, **options: Any) -> Any:
        result = call(tensors, *rest, **options)
        self._forward.gathers.note_pieces(tensors, result)
        return result

    def _note(self, result: Tensor, move: Move | None) -> None:
        if move is not None:
            self._forward.moves[result.grad_fn] = move

    def _takes_a_place_of_each_row(self, index: Any) -> bool:
        """Recognise ``x[torch.arange(n), places]``, by which decoders take a row's last token."""
        if not (type(index) is tuple and len(index) == 2 and id(index[0]) in self._ranges):
            return False
        (counting, version), places = self._ranges[id(index[0])], index[1]
        is_aligned = isinstance(places, Tensor) and places.shape == counting.shape
        return is_aligned and places.dtype != torch.bool and counting._version == version

    def _note_copy(self, written: Tensor, view: Tensor) -> None:
        """A copy into a part of each row keeps the rows first, in the whole and in the values."""
        base = written if written._base is None else written._base
        if kind_of(base.grad_fn) != "CopySlices" or not (view.ndim and base.is_contiguous()):
            return
        step, first = base.stride(0), view.storage_offset() - base.storage_offset()
        last = first + sum((view.size(dim) - 1) * view.stride(dim) for dim in range(1, view.ndim))
        if (len(view), view.stride(0)) == (len(base), step) and 0 <= first <= last < step:
            self._forward.rules[base.grad_fn] = functools.partial(_copied, view.ndim)


def _copied(ndim: int, edge: Edge) -> int | None:
    return 0 if edge.axis == 0 and (edge.position == 0 or edge.ndim == ndim) else None


def _along(whole: Tensor, dim: Any, index: Tensor, puts: bool, by_value: bool) -> Move | None:
    """An index that is given ``by_value`` moves lines if it is one column, expanded."""
    if not (type(dim) is int and whole.ndim and index.ndim) or index.is_inference():
        return None
    parts: Sequence[Any] = (*[EVERYTHING] * (dim % whole.ndim), index)
    if by_value:
        if len(parts) > 1 or index.shape[1:] != whole.shape[1:] or not index.numel():
            return None
        if any(
            step and size > 1
            for step, size in zip(index.stride()[1:], index.shape[1:], strict=True)
        ):
            return None
        parts = [index.as_strided(index.shape[:1], index.stride()[:1])]
    return Move(whole.shape, parts, puts)


_PUT_CALLS = (
    *(torch.index_add, Tensor.index_add, Tensor.index_add_),
    *(torch.index_copy, Tensor.index_copy, Tensor.index_copy_),
    *(torch.scatter, Tensor.scatter, Tensor.scatter_),
    *(torch.scatter_add, Tensor.scatter_add, Tensor.scatter_add_),
)
INDEXED: dict[Any, Call] = {
    torch.arange: Indexing.arange,
    torch.cat: Indexing.cat,
    Tensor.__getitem__: Indexing.index,
    Tensor.__setitem__: Indexing.assign,
    Tensor.copy_: Indexing.copy,
    **dict.fromkeys((torch.index_select, Tensor.index_select), Indexing.select),
    **dict.fromkeys((torch.gather, Tensor.gather), Indexing.select),
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), Indexing.masked_select),
    **dict.fromkeys(_PUT_CALLS, Indexing.put),
}
