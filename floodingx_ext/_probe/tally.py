"""The sum of the cosines between cells that differ in class and in batch, in little memory.

Cells arrive in rounds: batch by batch, or class by class. The tally keeps one sum of unit gradients
for each value of the other kind, its key. The products between those sums cover all pairs that
differ in key, and the pairs that share a round are then taken away.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from floodingx_ext._accordance import gram, pairs_across
from floodingx_ext._utils import available_bytes, describe_bytes

Gradient: TypeAlias = list[Tensor | None]

_SAFE_LENGTHS = (1e-18, 1e18)  # whose reciprocals float32 holds with room to spare


class NotFiniteError(ArithmeticError):
    pass


class Tally:
    """Watches the parameters at ``positions`` of each gradient. It never changes a gradient."""

    def __init__(self, positions: Sequence[int]):
        self._positions = positions
        self._sums: dict[Hashable, Gradient] = {}
        self._cells = Counter[Hashable]()
        self._nonzero_cells = Counter[Hashable]()
        # By pair of keys. A round that comes cell by cell is booked as a whole, under None.
        self._within: dict[tuple[Hashable, Hashable] | None, list[float]] = defaultdict(
            lambda: [0, 0]
        )
        self._running: Gradient | None = None  # the sum of this round's cells so far
        self._in_round = 0

    def add_round(self, keys: Sequence[Hashable], gradients: Sequence[Gradient]) -> None:
        """Add all cells of a round, or none if one of them is not finite."""
        cells = [self._own(gradient) for gradient in gradients]
        dots = _dots(cells)
        lengths = [math.sqrt(row[index]) for index, row in enumerate(dots)]
        for i, (key, cell) in enumerate(zip(keys, cells, strict=True)):
            self._add(key, cell, lengths[i])
            for j in range(i):
                booked = self._within[keys[j], key]
                booked[0] += dots[i][j] and dots[i][j] / lengths[i] / lengths[j]
                booked[1] += 1

    def add_cell(self, key: Hashable, gradient: Gradient, is_last: bool) -> None:
        """Add the next cell of a round, so that no other need be held beside it."""
        cell = self._own(gradient)
        dots = _dots([cell] if self._running is None else [cell, self._running])
        length, booked = math.sqrt(dots[0][0]), self._within[None]
        if self._running is not None and length:
            booked[0] += dots[0][1] / length
        booked[1] += self._in_round
        self._add(key, cell, length)
        if not is_last:
            self._running = _plus_unit(self._running, cell, length)
            self._in_round += 1

    def end_round(self) -> None:
        self._running, self._in_round = None, 0

    def accordance(self) -> float:
        """Return NaN if there is no pair."""
        within_pairs = int(sum(booked[1] for booked in self._within.values()))
        if not (pairs := pairs_across(self._cells.values()) - within_pairs):
            return math.nan
        dots = _dots(list(self._sums.values()))
        between = sum(sum(row[:index]) for index, row in enumerate(dots))
        return _mean(between - sum(booked[0] for booked in self._within.values()), pairs)

    def by_pair(self) -> dict[Hashable, dict[Hashable, float]]:
        """Return the accordance of each two keys, if all rounds came whole."""
        keys = sorted(self._sums)  # type: ignore[type-var]
        dots = _dots([self._sums[key] for key in keys])

        def mean(i: int, j: int) -> float:
            one, other = keys[min(i, j)], keys[max(i, j)]
            own = (self._nonzero_cells[one], self._cells[one])
            cosines, pairs = own if i == j else self._within.get((one, other), (0, 0))
            return _mean(dots[i][j] - cosines, self._cells[one] * self._cells[other] - pairs)

        return {a: {b: mean(i, j) for j, b in enumerate(keys)} for i, a in enumerate(keys)}

    def _own(self, gradient: Gradient) -> Gradient:
        return [gradient[position] for position in self._positions]

    def _add(self, key: Hashable, cell: Gradient, length: float) -> None:
        if key not in self._sums:
            _check_room(cell, len(self._sums))
        self._sums[key] = _plus_unit(self._sums.get(key), cell, length)
        self._cells[key] += 1
        self._nonzero_cells[key] += length > 0


def _mean(total: float, pairs: float) -> float:
    return min(max(total / pairs, -1.0), 1.0) if pairs else math.nan


def _dots(gradients: Sequence[Gradient]) -> list[list[float]]:
    # Sparse tensors and other devices go apart, or they would send all down the slow path.
    by_kind = defaultdict(list)
    for column in zip(*gradients, strict=True):
        if present := [tensor for tensor in column if tensor is not None]:
            by_kind[any(tensor.is_sparse for tensor in present), present[0].device].append(column)
    dots = torch.zeros(len(gradients), len(gradients), dtype=torch.float64, device="cpu")
    for columns in by_kind.values():
        rows = list(zip(*columns, strict=True))
        # The sum of a class whose gradients were all zero holds no tensor.
        held = [index for index, row in enumerate(rows) if any(t is not None for t in row)]
        places = torch.tensor(held, device="cpu")
        dots[places[:, None], places] += gram([rows[index] for index in held]).cpu()
    if not dots.isfinite().all():
        raise NotFiniteError
    return dots.tolist()


def _plus_unit(total: Gradient | None, cell: Gradient, length: float) -> Gradient:
    """Add ``cell / length`` to a float32 sum, in which a sparse gradient stays sparse."""
    total = total or [None] * len(cell)
    if not length:
        return total
    if not _SAFE_LENGTHS[0] < length < _SAFE_LENGTHS[1]:
        cell, length = [None if t is None else t.double() / length for t in cell], 1.0
    targets, terms = [], []
    for index, (old, new) in enumerate(zip(total, cell, strict=True)):
        if new is None:
            continue
        if old is None:
            total[index] = new.float() / length
        elif old.is_sparse or new.is_sparse:
            added = old.add(new.float(), alpha=1 / length) if new.is_sparse else new / length + old
            total[index] = added.coalesce() if added.is_sparse else added.float()
        else:
            targets.append(old)
            terms.append(new)
    if targets:
        torch._foreach_add_(targets, terms, alpha=1 / length)
    return total


def _check_room(cell: Gradient, sums: int) -> None:
    needs = Counter[torch.device]()
    for tensor in cell:
        if tensor is not None and not tensor.is_sparse:
            needs[tensor.device] += 4 * tensor.numel()
    for device, needed in needs.items():
        if (free := available_bytes(device)) is not None and free < needed:
            raise MemoryError(
                f"The probe holds {sums} sums of gradients, and has no room for a further one of "
                f"{describe_bytes(needed)}. Watch fewer parameters with parameters=, or do without "
                "class_pairs, which needs a sum for every class."
            )
