"""The interface of the three back ends: the native kernels, plain torch, and sharded gradients."""

from typing import Protocol, TypeAlias

from torch import Tensor

Sums: TypeAlias = tuple[tuple[Tensor | None, ...], ...]  # by class, then parameter


class Backend(Protocol):
    """The operations on one call's gradients. Classes and batches are numbered from 0."""

    def matrix(self, *, normalised: bool, per_parameter: bool) -> Tensor:
        """Return the dot products, or if ``normalised`` the cosines, in any shape."""

    def accordance(self, classes: list[int], batches: list[int]) -> Tensor:
        """Return one value. ``batches`` may be empty."""
