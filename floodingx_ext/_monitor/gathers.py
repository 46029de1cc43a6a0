"""Doubts a tensor whose lines were picked from the batch, and happen to be as many as its rows.

``hidden[mask]`` has a line for each row only if the mask marks one token in every row. The values
decide that, so the answer stays on the device.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floodingx_ext._monitor.moves import as_tensor
from floodingx_ext._monitor.provenance import Origin, Provenance, operands_of

_PUT_BACK = ("scatter", "index_add", "index_copy", "index_put", "index_reduce", "segment")


class _Pick(NamedTuple):
    length: int  # of the source's first dimension
    origin: Origin | None
    misses_a_row: Callable[[], Tensor]


class Gathers:
    def __init__(self, size: int, provenance: Provenance):
        self._size, self._provenance = size, provenance
        self.picked: dict[int, tuple[weakref.ref[Tensor], _Pick]] = {}
        self.has_reordered = False  # whole rows of the batch, as sorting by length does
        self._lengths = {size}  # that a tensor of the batch's rows or tokens has

    def note_batch(self, tensors: Sequence[Tensor]) -> None:
        shapes = (tensor.shape for tensor in tensors if not tensor.is_nested)
        self._lengths |= {s[0] * s[1] for s in shapes if len(s) > 1 and s[0] == self._size}

    def doubt_about(self, output: Tensor) -> Callable[[], Tensor] | None:
        """Return a function that says whether some row lacks its own line of the output."""
        pick = self._pick_of(output)
        if pick and pick.length in self._lengths and self._provenance.is_of_batch(pick.origin):
            return pick.misses_a_row
        return None

    def note_index(self, source: Tensor, index: Any, result: Tensor) -> None:
        """``index`` is what stands between the brackets."""
        first, *rest = map(as_tensor, index if type(index) is tuple and index else [index])
        if not (isinstance(first, Tensor) and first.ndim and self._has_rows(result)):
            return
        size, length, is_alone = self._size, len(source), not operands_of(rest, {})
        if length % size or (first.dtype != torch.bool and len(first) != size):
            return

        is_whole = length == size and (is_alone or self._pick_of(source) is not None)

        def misses_a_row() -> Tensor:
            if first.dtype == torch.bool:
                return (first.reshape(size, -1).sum(1) != 1).any()
            rows = (first % length // (length // size)).reshape(size, -1)
            if is_whole:  # rows in another order, as after sorting
                rows = rows.sort(0).values
            return (rows != torch.arange(size, device=rows.device)[:, None]).any()

        origin = self._provenance.origin_of(source)
        if length == size and is_alone and first.dtype != torch.bool:
            self.has_reordered |= origin is None or not origin.has_weights
        self._mark(result, _Pick(length, origin, misses_a_row))

    def note_pieces(self, pieces: Sequence[Tensor], result: Tensor) -> None:
        """Note a ``cat`` of one piece from each row, where some pieces are empty."""
        is_by_row = len(pieces) == self._size and self._has_rows(result)
        if is_by_row and any(len(piece) == 0 for piece in pieces):
            self._mark(result, _Pick(self._size, None, lambda: torch.tensor(True, device="cpu")))

    def follow(self, call: Any, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any) -> None:
        operands = [tensor for tensor in operands_of(args, kwargs) if self._has_rows(tensor)]
        picks = list(map(self._pick_of, operands))
        if not any(picks) or any(word in getattr(call, "__name__", "") for word in _PUT_BACK):
            return
        others = (tensor for tensor, pick in zip(operands, picks, strict=True) if pick is None)
        if all(map(self._provenance.origin_of, others)):  # or it has met rows of the batch
            for result in filter(self._has_rows, operands_of([made], {})):
                self._mark(result, self._pick_of(result) or next(filter(None, picks)))

    def _has_rows(self, tensor: Tensor) -> bool:
        return bool(tensor.ndim) and not tensor.is_nested and len(tensor) == self._size

    def _pick_of(self, tensor: Tensor) -> _Pick | None:
        known = self.picked.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def _mark(self, tensor: Tensor, pick: _Pick) -> None:
        self.picked[id(tensor)] = weakref.ref(tensor), pick
