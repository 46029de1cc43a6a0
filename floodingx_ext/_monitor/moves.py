"""Follows rows through an index that gathers lines of a tensor, or puts lines into one.

Only the index's values tell where a row goes, so following one waits for its device.
"""

import itertools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._monitor.graph import kind_of, shape_of
from floodingx_ext._monitor.rows import Batch, Layout, Lines
from floodingx_ext._monitor.rules import node_names

EVERYTHING = slice(None)
BASIC = (int, slice, type(...), type(None))  # the parts of an index that give a view
_SPLITS = frozenset(node_names("Split SplitWithSizes"))


class Move:
    """``whole[index]`` is read, or with ``puts`` written. A line is what one index value takes.

    The index holds only tensors and ``EVERYTHING``.
    """

    def __init__(self, whole: Sequence[int], index: Sequence[Any], puts: bool):
        self._index, self.puts = tuple(index), puts
        self._tensors = [part for part in index if isinstance(part, Tensor)]
        self._versions = [tensor._version for tensor in self._tensors]
        dims = sum(map(_dims_taken, index))
        self.shape, self.width = tuple(whole[:dims]), math.prod(whole[dims:])

    @classmethod
    def of(cls, node: Any, ndim: int, index: Any, puts: bool = False) -> "Move | None":
        """``index`` stands between the brackets of a tensor with ``ndim`` dimensions.

        torch applies its numbers, slices and Nones first, so the node sees a view.
        """
        parts = [*map(as_tensor, index if type(index) is tuple else [index])]
        if not all(type(part) in BASIC or _is_an_index(part) for part in parts):
            return None
        if gaps := [place for place, part in enumerate(parts) if part is ...]:
            skipped = ndim + 1 - sum(map(_dims_taken, parts))
            parts[gaps[0] : gaps[0] + 1] = [EVERYTHING] * skipped
        kept = (own for own in parts if not _is_a_number(own))
        parts = [own if isinstance(own, Tensor) else EVERYTHING for own in kept]
        while parts and parts[-1] is EVERYTHING:
            parts.pop()
        return cls(shape_of(node, 0) if puts else shape_of(*node.next_functions[0]), parts, puts)

    @classmethod
    def of_a_piece(cls, node: Any, output: int, position: int) -> "Move | None":
        """Return what a ``cat`` or ``split`` along the first dimension does with one piece."""
        if not (puts := kind_of(node) == "CatBackward0") and kind_of(node) not in _SPLITS:
            return None
        if puts:
            whole = shape_of(node, 0)
            pieces = [shape_of(*own) if own[0] else None for own in node.next_functions]
        else:
            whole = shape_of(*node.next_functions[0])
            pieces = [shape_of(node, number) for number in range(len(node._input_metadata))]
        if any(own is None or own[1:] != whole[1:] for own in pieces):
            return None
        ends = [0, *itertools.accumulate(own[0] for own in pieces if own)]
        if ends[-1] != whole[0]:
            return None
        number = position if puts else output
        return cls(whole, [torch.arange(ends[number], ends[number + 1], device="cpu")], puts)

    @property
    def keeps_the_first_dimension(self) -> bool:
        """Tensors that do not stand side by side in an index send their dimensions to the front."""
        rest = [*itertools.dropwhile(lambda part: part is EVERYTHING, self._index)]
        return len(rest) < len(self._index) and all(isinstance(part, Tensor) for part in rest)

    def lines(self) -> Tensor | None:
        """Return the number of each line that the index takes, unless it has been changed since."""
        if self._versions != [tensor._version for tensor in self._tensors] or not self.width:
            return None
        device = next((t.device for t in self._tensors if not t.is_cpu), "cpu")
        whole = torch.arange(math.prod(self.shape), device=device).view(self.shape)
        return whole[self._index].flatten()


class Moves:
    def __init__(self, batch: Batch):
        self._batch = batch
        #: Whether a layout names rows for lines that got no gradient, on no ground but the others.
        self.has_guessed = False

    def through(self, move: Move, size: int, layout: Layout) -> Layout | None:
        """Return the layout of the gradient that a move gives its source of ``size`` values."""
        rows, stride = layout
        if (lines := move.lines()) is None or (move.puts and size != len(lines) * move.width):
            return None
        if rows.distinct > 1 and move.width % (stride * rows.distinct) == 0:
            return layout  # each line holds all rows
        if (by_line := layout.in_items(move.width)) is None:
            return None
        length = math.prod(move.shape)
        if move.puts:
            numbers = by_line.numbers(length, lines.device)[lines]
            found: Layout | None = Layout(Lines(self._batch, numbers, by_line, length), 1)
        else:
            found = self._put_back(by_line, lines, length)
        return found and found.in_values(move.width)

    def _put_back(self, taken: Layout, lines: Tensor, length: int) -> Layout | None:
        """Lines that were not taken get no gradient, so any layout that fits the others is true."""
        numbers = taken.numbers(len(lines), lines.device)

        def fits(layout: Layout) -> bool:
            return torch.equal(layout.numbers(length, lines.device)[lines], numbers)

        if (source := _source_of(taken, length)) and fits(source):
            return source
        found = numbers.new_full([length], -1).index_put_((lines,), numbers)
        self.has_guessed = self.has_guessed or bool((found < 0).any())
        stride, rest = divmod(length, self._batch.distinct)
        if stride and not rest and fits(rows_first := Layout(self._batch, stride)):
            return rows_first
        own = Layout(Lines(self._batch, found.clamp(min=0)), 1)
        return own if fits(own) else None  # or one line went to two rows


def _source_of(taken: Layout, length: int) -> Layout | None:
    """Return the layout of the tensor that the lines were put into, for one of this length."""
    lines = taken.rows
    if not isinstance(lines, Lines) or lines.source is None or not 0 < lines.length <= length:
        return None
    return None if length % lines.length else lines.source.in_values(length // lines.length)


def as_tensor(index: Any) -> Any:
    """Copy an array, or a flat list of numbers. Any other part of an index stays as it is."""
    is_flat = isinstance(index, list) and index and all(isinstance(own, Integral) for own in index)
    if not (is_flat or type(index).__name__ == "ndarray"):
        return index
    tensor = torch.tensor(index, device="cpu")
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()


def _is_a_number(part: Any) -> bool:
    return type(part) is int or (isinstance(part, Tensor) and part.ndim == 0)


def _is_an_index(part: Any) -> bool:
    if not isinstance(part, Tensor) or part.is_inference():
        return False
    return part.dtype in (torch.int32, torch.int64) or (part.dtype == torch.bool and part.ndim > 0)


def _dims_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.ndim
    return part is not None
