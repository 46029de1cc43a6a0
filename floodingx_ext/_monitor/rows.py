"""Which class each value of a gradient belongs to.

Note [Strides]
A gradient "has stride s" if its value number i, counted as in a contiguous tensor, comes from row
``i // s % N`` of the model's output alone. [N, T, D] has stride T·D, the time-first [T, N, D] has
stride D, and no view or reshape changes either.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from floodingx_ext._accordance import Label
from floodingx_ext._model import rows_by_class
from floodingx_ext._monitor.precision import widened
from floodingx_ext._utils import to_device

_MOST_CLASSES_BY_PRODUCT = 32  # above it, adding up each row first takes less arithmetic


class Rows:
    """A batch's rows by class. The tables are made on the host, so that no device is waited for."""

    def __init__(self, labels: Sequence[Label]):
        members = sorted(rows_by_class(labels).items(), key=lambda item: len(item[1]))
        self.labels = [label for label, _ in members]
        self.size, self.sizes = len(labels), {label: len(rows) for label, rows in members}
        # Within one class it does not matter how the rows mix, so they count as one.
        groups = [rows for _, rows in members] if len(members) > 1 else [[0]]
        self.counts = list(map(len, groups))
        self.distinct = sum(self.counts)
        self._order = torch.tensor(list(itertools.chain(*groups)), device="cpu")
        place_of = {row: place for place, rows in enumerate(groups) for row in rows}
        self._classes = torch.tensor([place_of[row] for row in sorted(place_of)], device="cpu")
        # A run is the classes of one size, which one batched product serves.
        runs = Counter(self.counts)
        self.runs, self.rows_in_runs = [*runs.values()], [n * size for size, n in runs.items()]
        self._tables: dict[Hashable, Tensor] = {}

    def classes(self, items: int, stride: int, device: torch.device) -> Tensor:
        """Return the class of each item, as its place in ``labels``. ``stride`` counts items."""

        def make() -> Tensor:
            outer = items // stride // self.distinct
            return self._classes[:, None].expand(outer, -1, stride).flatten()

        return self._table(("classes", items, stride), device, make)

    def order(self, items: int, stride: int, device: torch.device) -> Tensor:
        """Return the indices that sort the items by class."""

        def make() -> Tensor:
            indices = torch.arange(items, device="cpu").view(-1, self.distinct, stride)
            return indices.transpose(0, 1)[self._order].flatten()

        return self._table(("order", items, stride), device, make)

    def members(self, items: int, stride: int, like: Tensor) -> Tensor:
        """Return the [classes, items] matrix that has a one where the item is of the class."""

        def make() -> Tensor:
            places = torch.arange(len(self.labels), device="cpu")[:, None]
            return (places == self.classes(items, stride, places.device)).to(like.dtype)

        return self._table(("members", items, stride, like.dtype), like.device, make)

    def ones(self, like: Tensor) -> Tensor:
        """Return the [1, classes] matrix that adds up the classes."""
        return self._table(
            like.dtype, like.device, lambda: like.new_ones(1, len(self.labels), device="cpu")
        )

    def class_sums(self, items: Tensor, stride: int) -> Tensor:
        """Add up the lines of an [items, width] matrix by class, in float32 at least."""
        wide = widened(items.dtype)
        if len(self.labels) > _MOST_CLASSES_BY_PRODUCT or wide != items.dtype:
            by_row = items.unflatten(0, (-1, self.distinct, stride))
            items, stride = by_row.sum((0, 2), dtype=wide), 1
        return self.members(items.size(0), stride, items).mm(items)

    def _table(self, key: Hashable, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
        if (key, device) not in self._tables:
            self._tables[key, device] = to_device(make(), device)
        return self._tables[key, device]
