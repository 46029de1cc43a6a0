"""Which class each value of a gradient belongs to.

Note [Layouts]
A gradient "has stride s" over N rows if its value number i, counted as in a contiguous tensor,
comes from row ``i // s % N`` of the model's output alone. [N, T, D] has stride T·D, the time-first
[T, N, D] has stride D, and no view or reshape changes either. Lines that an index has gathered,
such as an expert's tokens, take the place of the rows, and each knows the row that it came from.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from floodingx_ext._accordance import Label
from floodingx_ext._model import rows_by_class
from floodingx_ext._monitor.precision import widened
from floodingx_ext._utils import to_device

_MOST_CLASSES_BY_PRODUCT = 8  # above it, adding up each row first is faster


class Rows:
    """Rows by class. The tables are made on the device, from one value for each row."""

    def __init__(self, labels: list[Label], classes: Tensor):
        """``classes`` holds each row's place in ``labels``."""
        self.labels, self._classes, self.distinct = labels, classes, len(classes)
        self._tables: dict[Hashable, Tensor] = {}

    @functools.cached_property
    def counts(self) -> list[int]:
        return torch.bincount(self._classes, minlength=len(self.labels)).tolist()

    @functools.cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The length and the rows of each run of equal classes, which one product serves."""
        return [(len([*run]), count) for count, run in itertools.groupby(self.counts)]

    def numbers(self, device: torch.device) -> Tensor:
        """Return the row of the batch that each of these rows belongs to."""
        return torch.arange(self.distinct, device=device)

    def classes(self, device: torch.device) -> Tensor:
        return self.table("classes", device, lambda: to_device(self._classes, device))

    def table(self, key: Hashable, device: torch.device, make: Callable[[], Tensor]) -> Tensor:
        if (key, device) not in self._tables:
            self._tables[key, device] = make()
        return self._tables[key, device]


class Batch(Rows):
    """``shape`` is that of the labels. If each token has one, the tokens count as rows."""

    def __init__(self, labels: Sequence[Label], shape: tuple[int, ...]):
        members = sorted(rows_by_class(labels).items(), key=lambda item: len(item[1]))
        places = {label: place for place, (label, _) in enumerate(members)}
        # Within one class it does not matter how the rows mix, so they count as one.
        classes = [places[label] for label in labels] if len(places) > 1 else [0]
        super().__init__(list(places), torch.tensor(classes, device="cpu"))
        self.shape, self.sizes = shape, {label: len(rows) for label, rows in members}

    def layout_of(self, shape: Sequence[int]) -> "Layout":
        """Return that of an output whose first dimensions are those of the labels."""
        return Layout(self, math.prod(shape[len(self.shape) :]) if self.distinct > 1 else 1)


class Lines(Rows):
    """``source`` is the layout, in lines, of the ``length`` lines that these were taken from."""

    def __init__(
        self, batch: Batch, numbers: Tensor, source: "Layout | None" = None, length: int = 0
    ):
        # No line gives no gradient, which may as well be that of the first row.
        self._numbers = numbers if len(numbers) else numbers.new_zeros(1)
        super().__init__(batch.labels, batch.classes(numbers.device)[self._numbers])
        self.source, self.length = source, length

    def numbers(self, device: torch.device) -> Tensor:
        return to_device(self._numbers, device)


class Layout(NamedTuple):
    """The stride counts values or items. With one distinct row it says nothing, and is 1."""

    rows: Rows
    stride: int

    def in_items(self, size: int) -> "Layout | None":
        """Return None if an item of ``size`` values would hold several rows."""
        if self.rows.distinct == 1:
            return self
        return None if self.stride % size else Layout(self.rows, self.stride // size)

    def in_values(self, size: int) -> "Layout":
        return self if self.rows.distinct == 1 else Layout(self.rows, self.stride * size)

    def agrees_with(self, other: "Layout") -> bool:
        if self == other:
            return True
        if self.stride != other.stride or self.rows.distinct != other.rows.distinct:
            return False
        device = self.rows._classes.device
        return torch.equal(self.rows.numbers(device), other.rows.numbers(device))

    def numbers(self, items: int, device: torch.device) -> Tensor:
        """Return each item's row of the batch."""
        return self._spread(self.rows.numbers(device), items)

    def classes(self, items: int, device: torch.device) -> Tensor:
        """Return each item's class, as its place in the labels."""
        key = "classes", items, self.stride
        return self.rows.table(key, device, lambda: self._spread(self.rows.classes(device), items))

    def order(self, items: int, device: torch.device) -> Tensor:
        """Return the indices that sort the items by class."""
        key = "order", items, self.stride
        return self.rows.table(
            key, device, lambda: self.classes(items, device).argsort(stable=True)
        )

    def members(self, items: int, like: Tensor) -> Tensor:
        """Return the [classes, items] matrix that has a one where the item is of the class."""

        def make() -> Tensor:
            places = torch.arange(len(self.rows.labels), device=like.device)[:, None]
            return (places == self.classes(items, like.device)).to(like.dtype)

        return self.rows.table(("members", items, self.stride, like.dtype), like.device, make)

    def class_sums(self, items: Tensor) -> Tensor:
        """Add up the lines of an [items, width] matrix by class, in float32 at least."""
        layout, wide = self, widened(items.dtype)
        if len(self.rows.labels) > _MOST_CLASSES_BY_PRODUCT or wide != items.dtype:
            by_row = items.unflatten(0, (-1, self.rows.distinct, self.stride))
            items, layout = by_row.sum((0, 2), dtype=wide), Layout(self.rows, 1)
        return layout.members(items.size(0), items).mm(items)

    def masked(self, gradient: Tensor, place: int) -> Tensor:
        """Return the gradient with zeros for all classes but that at this place in the labels."""
        if not gradient.numel():
            return gradient
        is_own = self.rows.classes(gradient.device)[:, None] == place
        by_row = gradient.to_dense().reshape(-1, self.rows.distinct, self.stride)
        return torch.where(is_own, by_row, 0).view(gradient.shape)

    def _spread(self, by_row: Tensor, items: int) -> Tensor:
        outer = items // self.stride // self.rows.distinct
        return by_row[:, None].expand(outer, -1, self.stride).flatten()
