"""Reads from a loss's autograd graph what its mean divides by.

The mean losses of a batch's parts add up to the batch's own only if each is weighted by its
denominator. That is its number of rows for a plain mean, but not with class weights, row weights
or ignored rows. The graph knows it, so the user need not say.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from floodingx_ext._utils import read_numbers, warn_caller

IGNORED = -100  # the label that torch's losses and transformers pass over

_LINEAR = re.compile("(Add|Sub|Rsub|Neg|Mul|Div|ToCopy|Clone|View|Squeeze|Unsqueeze)Backward")
_MASKING = re.compile("(Index|MaskedSelect)Backward")
_MEAN, _SUM = 1, 2  # as torch numbers reductions


class _UnreadableError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Denominator:
    """One value for each mean that the loss adds up, each over its constant factor."""

    terms: Sequence[float]
    tolerance: float
    hides_rows: bool = False  # it is 0, but the rows add to the loss all the same

    @property
    def value(self) -> float:
        return max(self.terms)

    def agrees_with(self, other: "Denominator") -> bool:
        """Return whether one weight for each of the two losses serves all of their terms."""
        if self.hides_rows:
            return False
        return not (self.value and other.value) or (
            len(self.terms) == len(other.terms)
            and all(
                math.isclose(ours / self.value, theirs / other.value, rel_tol=self.tolerance)
                for ours, theirs in zip(self.terms, other.terms, strict=True)
            )
        )


def read_denominator(loss: Tensor, rows: int) -> Denominator | None:
    """Return None unless the loss is a sum of means. Call this before its backward pass."""
    return read_denominator_and_loss(loss, rows)[0]


def read_denominator_and_loss(loss: Tensor, rows: int) -> tuple[Denominator | None, float]:
    try:
        nodes, sizes = zip(*_means(loss.grad_fn, rows, is_divided=False), strict=True)
    except (_UnreadableError, AttributeError):  # the nodes' attributes are private
        return None, loss.item()
    factors = torch.autograd.grad(
        loss, [GradientEdge(node, 0) for node in nodes], retain_graph=True
    )
    value, *numbers = read_numbers([loss.detach(), *factors, *map(torch.as_tensor, sizes)])
    return _denominator(loss, nodes, numbers[len(nodes) :], numbers[: len(nodes)]), value


def _denominator(
    loss: Tensor, nodes: Sequence[Any], sizes: Sequence[float], factors: Sequence[float]
) -> Denominator | None:
    factors = list(map(abs, factors))
    terms = [size / factor for size, factor in zip(sizes, factors, strict=True) if factor != 0]
    tolerance = max(8 * torch.finfo(loss.dtype).eps, 1e-5)
    if not (terms and all(map(math.isfinite, terms))):
        return None
    # Label smoothing gives a loss even to the rows of a class whose weight is 0.
    hides_rows = not any(terms) and len(terms) > 1 and any(map(_has_labelled_rows, nodes))
    return Denominator(terms, tolerance, hides_rows)


def _has_labelled_rows(node: Any) -> bool:
    return bool(node.name().startswith("NllLoss") and (node._saved_target != IGNORED).any())


def _means(node: Any, rows: int, is_divided: bool) -> Iterator[tuple[Any, Tensor | float]]:
    """Yield each node that reduces rows to a number, and what that node itself divides by."""
    name = node.name()
    inputs = [(source, index) for source, index in node.next_functions if source is not None]
    if len(inputs) != 1 and not name.startswith(("AddBackward", "SubBackward")):
        raise _UnreadableError
    source, index = inputs[0]
    shape = tuple(source._input_metadata[index].shape)
    by_name = {"MeanBackward": _MEAN, "SumBackward": _SUM}.get(name.rstrip("01"))
    reduction = getattr(node, "_saved_reduction", by_name)
    if _LINEAR.match(name) or (by_name and not shape):
        is_division = name.startswith("Div")
        if is_division and node.next_functions[0][0] is None:
            raise _UnreadableError
        for source, _ in inputs:
            yield from _means(source, rows, is_divided or is_division)
    elif reduction == _SUM and is_divided:
        yield node, 1.0
    elif reduction == _MEAN and name.startswith("NllLoss"):
        yield node, node._saved_total_weight.detach()
    elif reduction == _MEAN and (shape[:1] in ((rows,), (0,)) or _MASKING.match(source.name())):
        yield node, math.prod(shape)
    else:
        raise _UnreadableError


def total_of(parts: Sequence[Denominator | None]) -> Denominator | None:
    """Return the denominator of the parts' rows taken together."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    largest, total = max(known, key=lambda part: part.value), sum(part.value for part in known)
    terms = [term and term * total / largest.value for term in largest.terms]
    return Denominator(terms, largest.tolerance)


def add_up(parts: Sequence[Denominator | None]) -> bool:
    """Return whether the parts' losses, weighted by these, are the loss of all their rows."""
    total = total_of(parts)
    return total is not None and all(part is not None and part.agrees_with(total) for part in parts)


def check_joinable(micro_batches: Sequence[Denominator | None]) -> None:
    if total_of(micro_batches) is None:
        warn_caller(
            "It is not clear what the loss divides by, so its micro-batches are weighted by their "
            "rows. That is right for a plain mean, but not with class weights or row weights. End "
            "the loss in a mean, or in a sum that is divided by the total weight."
        )
    elif not add_up(micro_batches):
        raise ValueError(
            "The loss adds up means with different denominators, such as a class-weighted mean and "
            "a plain one, so its micro-batches do not add up to the whole batch's loss. Give the "
            "terms one denominator, or do not accumulate gradients."
        )
