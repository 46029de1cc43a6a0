"""The interface of the back ends: the kernels, plain torch, and gradients in parts or shards."""

from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

Sums: TypeAlias = tuple[tuple[Tensor | None, ...], ...]  # by class, then parameter
TOTALS = ("within", "within_pairs", "batches", "skipped")  # as Ledger in csrc/cells.h has them


class TrackerSums(NamedTuple):
    """What a tracker's batch is added to."""

    sums: Sums  # of the batch's classes
    ledger: Tensor  # float64: the TOTALS, then the number of batches that held each class
    slots: list[int]  # for each of the batch's classes, its place among those numbers


class Backend(Protocol):
    """The operations on one call's gradients. Classes and batches are numbered from 0."""

    def matrix(self, *, normalised: bool, per_parameter: bool) -> Tensor:
        """Return the dot products, or if ``normalised`` the cosines, in any shape."""

    def accordance(self, classes: list[int], batches: list[int]) -> Tensor:
        """Return one value. ``batches`` may be empty."""
