"""Gradients as one flat list of tensors, which is what autograd and torch.library can follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from floodingx_ext._accordance.forms import Gradients


@dataclass(frozen=True)
class Slots:
    """Where each tensor of the list belongs. Entries that are None have no slot."""

    places: list[int]  # rising: parameter * rows + row
    size: int  # G
    parameters: int
    stacked: bool
    keys: Sequence[Any] | None  # for messages

    @property
    def rows(self) -> int:
        return 1 if self.stacked else self.size

    def filled(self, tensors: Sequence[Any]) -> Gradients:
        rows = self.rows
        table = [None] * (rows * self.parameters)
        for place, tensor in zip(self.places, tensors, strict=True):
            table[place] = tensor
        entries = tuple(table if self.stacked else [tuple(table[g::rows]) for g in range(rows)])
        return Gradients(entries, self.stacked, self.size, self.keys)

    def for_one_sum(self) -> "Slots":
        """Return one slot for each parameter that has any."""
        used = list(dict.fromkeys([place // self.rows for place in self.places]))
        return Slots(used, 1, self.parameters, self.stacked, self.keys)


def flattened(gradients: Gradients) -> tuple[list[Any], Slots]:
    entries, stacked, size, keys = gradients
    table = entries if stacked else [e for column in zip(*entries, strict=True) for e in column]
    places = [place for place, entry in enumerate(table) if entry is not None]
    return [table[p] for p in places], Slots(places, size, gradients.parameters, stacked, keys)
