"""A batch's gradients by class, and the flooded training step that they add up to."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import Label, combine
from floodingx_ext._utils import (
    Group,
    checked_level,
    is_below,
    resolve_group,
    sum_over_ranks,
    to_device,
)

_Row: TypeAlias = Sequence[Tensor | None]


@dataclasses.dataclass(frozen=True)
class Part:
    """The mean loss over some rows, and its gradient."""

    rows: int
    weight: float  # their number, or the sum of their row_weights
    loss: Tensor
    gradient: _Row


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClassGradients:
    """What :func:`class_gradients` returns. Add micro-batches with ``+`` or ``sum``."""

    _classes: dict[Label, Part]  # sorted
    _parts: list[Part]  # their weighted mean is the step
    _parameters: dict[Any, Tensor]
    _ddp: DistributedDataParallel | None

    @property
    def labels(self) -> list[Label]:
        """The classes that count in the loss, sorted."""
        return list(self._classes)

    @property
    def counts(self) -> list[int]:
        """The number of rows of each label."""
        return [self._classes[label].rows for label in self.labels]

    @property
    def grads(self) -> list[Any]:
        """One gradient per label: dicts where the parameters came with names, else lists."""
        rows = [self._classes[label].gradient for label in self.labels]
        if isinstance(next(iter(self._parameters)), str):
            return [dict(zip(self._parameters, row, strict=True)) for row in rows]
        return [list(row) for row in rows]

    @property
    def loss(self) -> Tensor:
        """The mean over this process's rows, unflooded and unscaled."""
        return _mean_loss(self._parts)

    def backward(self, flood_level: float | None = None, *, process_group: Group = None) -> Tensor:
        """Add to ``.grad`` what ``flood(loss, flood_level).backward()`` would; return the raw loss.

        On several processes every rank must call this. The loss is then the mean of the ranks'
        losses, weighted by their rows or ``row_weights``, and every rank gets the same gradient.
        ``process_group=False`` keeps it local.
        """
        level = None if flood_level is None else checked_level(flood_level, "flood_level")
        parameters, parts = list(self._parameters.values()), self._parts
        group = resolve_group(process_group, self._ddp)
        loss, share, used = self.loss, 1.0, list[bool]()
        if group is not None:
            loss, share, used = _over_ranks(parts, group)
        grads, shares = _weighted(parts)
        sign = 1 - 2 * is_below(loss, level).to(loss.dtype)  # it stays on the device
        weights = to_device(torch.tensor(shares, dtype=loss.dtype, device="cpu"), loss.device)
        weights *= sign * share
        if group is not None:
            own = combine(grads, weights) if grads else [None] * len(parameters)
            steps = [
                torch.zeros_like(parameter) if use and step is None else step
                for parameter, step, use in zip(parameters, own, used, strict=True)
            ]
            sum_over_ranks([step for step in steps if step is not None], group)
            _broadcast_buffers(self._ddp, group)
            grads, weights = [steps] * any(used), sign.new_ones(1)
        if grads:
            combine(grads, weights, add_to=parameters, process_group=False)
        return loss

    def __add__(self, other: "ClassGradients") -> "ClassGradients":
        """Join two micro-batches into a batch with one sign, by their rows or ``row_weights``."""
        if not isinstance(other, ClassGradients):
            return NotImplemented
        if list(map(id, self._parameters.values())) != list(map(id, other._parameters.values())):
            raise ValueError("Only gradients with respect to the same parameters can be added.")
        classes = {
            label: _joined(
                [split._classes[label] for split in (self, other) if label in split._classes]
            )
            for label in sorted(self._classes | other._classes)
        }
        if self._is_sum_of_classes and other._is_sum_of_classes:  # so no further gradient is held
            parts = list(classes.values())
        else:
            parts = [_joined(self._parts + other._parts)]
        return dataclasses.replace(self, _classes=classes, _parts=parts)

    @property
    def _is_sum_of_classes(self) -> bool:
        return list(map(id, self._parts)) == list(map(id, self._classes.values()))

    def __radd__(self, other: int) -> "ClassGradients":
        return self if other == 0 else NotImplemented


def _shares(parts: Sequence[Part]) -> list[float]:
    total = sum(part.weight for part in parts)
    return [part.weight and part.weight / total for part in parts]


def _weighted(parts: Sequence[Part]) -> tuple[list[_Row], list[float]]:
    """Return the gradients that count, and their shares."""
    counted = [part for part in parts if part.weight]
    return [part.gradient for part in counted], _shares(counted)


def _mean_loss(parts: Sequence[Part]) -> Tensor:
    terms = [part.loss * share for part, share in zip(parts, _shares(parts), strict=True) if share]
    return torch.stack(terms).sum() if terms else parts[0].loss


def _joined(parts: Sequence[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    grads, shares = _weighted(parts)
    return Part(
        sum(part.rows for part in parts),
        sum(part.weight for part in parts),
        _mean_loss(parts),
        combine(grads, shares) if grads else parts[0].gradient,
    )


def _over_ranks(
    parts: Sequence[Part], group: "dist.ProcessGroup"
) -> tuple[Tensor, float, list[bool]]:
    """Return the mean loss of all ranks, this rank's share in it, and what any rank has used."""
    loss = _mean_loss(parts)
    own = Part(sum(p.rows for p in parts), sum(p.weight for p in parts), loss.cpu(), ())
    is_sparse = any(grad is not None and grad.is_sparse for part in parts for grad in part.gradient)
    columns = zip(*(part.gradient for part in parts), strict=True)
    used = [any(grad is not None for grad in column) for column in columns]
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (own, is_sparse, used), group)
    ranks, sparse, uses = zip(*gathered, strict=True)
    if any(sparse):
        raise ValueError("backward cannot add up sparse gradients across processes.")
    share = _shares(ranks)[dist.get_rank(group)]
    return _mean_loss(ranks).to(loss), share, list(map(any, zip(*uses, strict=True)))


def _broadcast_buffers(ddp: DistributedDataParallel | None, group: "dist.ProcessGroup") -> None:
    """Do once a step what DDP does before every forward."""
    if ddp is not None and ddp.broadcast_buffers:
        for buffer in ddp.modules_buffers:
            dist.broadcast(buffer.detach(), group=group, group_src=0)
