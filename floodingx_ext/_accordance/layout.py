"""Mends the layout of checked tensors so that the kernels can read them by address."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._accordance import extension
from floodingx_ext._accordance.forms import Gradients


def for_kernels(checked: Gradients, like: Sequence[Tensor | None] | None = None) -> Gradients:
    """Give each parameter one dense layout, or that of ``like``. Copies only what lacks it."""
    if checked.stacked:
        if like is None and not any(e is not None and e.is_sparse for e in checked.entries):
            return checked._replace(entries=tuple(map(_with_dense_rows, checked.entries)))
        rows = [[None] * checked.size if e is None else rows_of(e) for e in checked.entries]
        checked = checked._replace(stacked=False).with_columns(rows)
    models = like or [None] * checked.parameters
    columns = [_with_one_layout(checked.column(p), model) for p, model in enumerate(models)]
    return checked.with_columns(columns)


def sum_layout(entry: Tensor, stacked: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape and strides for a sum that gradients like this one add to without a copy."""
    shape = tuple(entry.shape[1:] if stacked else entry.shape)
    if entry.is_sparse:
        return shape, _contiguous_strides(shape)
    return shape, dense_strides(entry[0] if stacked else entry)


def rows_of(stacked: Tensor) -> Sequence[Tensor]:
    if not stacked.is_sparse:
        return stacked.unbind()
    # Indexing a sparse tensor scans all of it, so G such calls would take G² time.
    indices, values = stacked.indices(), stacked.values()
    counts = torch.bincount(indices[0], minlength=len(stacked)).tolist()
    return [
        torch.sparse_coo_tensor(i, v, stacked.shape[1:], is_coalesced=True, check_invariants=False)
        for i, v in zip(indices[1:].split(counts, 1), values.split(counts), strict=True)
    ]


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the tensor's strides if it is dense in some order, and else contiguous ones."""
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    if tensor.permute(order).is_contiguous():
        return tensor.stride()
    return _contiguous_strides(tensor.shape)


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % tensor.element_size() == 0


def _laid_out(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    matches = all(size == 1 or actual == wanted for size, actual, wanted in dimensions)
    if tensor.numel() == 0 or (matches and _is_aligned(tensor)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _with_dense_rows(stacked: Tensor | None) -> Tensor | None:
    if stacked is None:
        return None
    if stacked.stride(0) == 0:  # one row stands for all, so one copy will do
        return _laid_out(stacked[0], dense_strides(stacked[0])).expand(stacked.shape)
    if dense_strides(stacked[0]) == stacked.stride()[1:] and _is_aligned(stacked):
        return stacked
    return _laid_out(stacked, _contiguous_strides(stacked.shape))


def _with_one_layout(column: list[Tensor | None], model: Tensor | None) -> list[Any]:
    if model is not None and not model.is_contiguous():  # sparse offsets assume that it is
        column = [None if entry is None else entry.to_dense() for entry in column]
    present = [entry for entry in column if entry is not None]
    if not present:
        return column
    if any(entry.is_sparse for entry in present):
        strides = _contiguous_strides(present[0].shape)
    else:
        strides = dense_strides(present[0] if model is None else model)
    return [
        None if e is None else _sparse_entry(e) if e.is_sparse else _laid_out(e, strides)
        for e in column
    ]


def _sparse_entry(tensor: Tensor) -> object:
    """Describe a coalesced tensor as csrc/gather.h expects."""
    strides = _contiguous_strides(tensor.shape)[: tensor.sparse_dim()]
    steps = torch.tensor(strides, dtype=torch.int64, device="cpu")
    offsets = (tensor.indices().cpu() * steps[:, None]).sum(0)
    values = tensor.values()
    values = _laid_out(values.resolve_neg(), _contiguous_strides(values.shape))
    return extension.native.SparseEntry(values, offsets.tolist(), tensor.numel())
