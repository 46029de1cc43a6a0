"""Sums over the steps of a run, whose terms stay on the device until somebody reads them."""

import math
from collections.abc import Sequence

from torch import Tensor

from floodingx_ext._utils import to_host

_MOST_UNREAD = 4096  # each takes up to 512 bytes of the device's memory


class RunningSums:
    """Adds up rows of numbers in float64. A row that holds inf or NaN is left out."""

    def __init__(self, sums: Sequence[float], count: float = 0):
        self._sums, self._count = list(sums), count
        self._unread: list[Tensor] = []

    def add(self, row: Tensor) -> None:
        self._unread.append(row)
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> tuple[list[float], float]:
        """Return the sums, and the number of rows in them."""
        unread, self._unread = self._unread, []
        for values in (row.tolist() for row in to_host(unread) if row is not None):
            if all(map(math.isfinite, values)):
                self._sums = [a + b for a, b in zip(self._sums, values, strict=True)]
                self._count += 1
        return list(self._sums), self._count
