"""One gradient per class, and the flooded training step that they add up to."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import Label, Labels, read_labels
from floodingx_ext._training.denominators import (
    IGNORED,
    Denominator,
    add_up,
    check_joinable,
    read_denominator,
    total_of,
)
from floodingx_ext._training.parameters import Parameters, trainable_parameters
from floodingx_ext._utils import (
    Group,
    check_loss,
    checked_level,
    ddp_without_collectives,
    resolve_group,
    sum_numbers,
    sum_over_ranks,
)

_Row: TypeAlias = Sequence[Tensor | None]


@dataclasses.dataclass(frozen=True)
class _Part:
    """The mean loss over some rows, and its gradient."""

    rows: int
    denominator: Denominator | None
    loss: Tensor
    gradient: _Row


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClassGradients:
    """What :func:`class_gradients` returns. Add micro-batches with ``+`` or ``sum``."""

    _classes: dict[Label, _Part]  # sorted, and with the ignored rows as a class
    _whole: _Part | None  # only where the classes do not add up to it
    _parameters: dict[Any, Tensor]
    _ddp: DistributedDataParallel | None

    @property
    def labels(self) -> list[Label]:
        """The classes that count in the loss, sorted."""
        return [
            label
            for label, part in self._classes.items()
            if label != IGNORED and not _is_weightless(part.denominator)
        ]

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

    @property
    def _parts(self) -> list[_Part]:
        return [self._whole] if self._whole else list(self._classes.values())

    def backward(self, flood_level: float | None = None, *, process_group: Group = None) -> Tensor:
        """Add to ``.grad`` what ``flood(loss, flood_level).backward()`` would; return the raw loss.

        On several processes every rank must call this. The loss is then the mean over all ranks'
        rows, and every rank gets the same gradient. ``process_group=False`` keeps it local.
        """
        level = 0.0 if flood_level is None else checked_level(flood_level, "flood_level")
        parameters, parts = list(self._parameters.values()), self._parts
        columns = list(zip(*(part.gradient for part in parts), strict=True))
        group = resolve_group(process_group, self._ddp)
        loss, share = self.loss, 1.0
        used = [any(grad is not None for grad in column) for column in columns]
        if group is not None:
            loss, share, used = _over_ranks(parts, used, group)

        # Reading the loss waits for the device, which costs less than a pass to apply the sign.
        sign = -1 if flood_level is not None and loss < level else 1
        weights = [sign * share * own for own in _shares(parts)]
        stepped = [(p, c) for p, c, use in zip(parameters, columns, used, strict=True) if use]
        with torch.no_grad():
            steps = [_step_for(parameter, column, weights) for parameter, column in stepped]
            if group is not None:
                sum_over_ranks(steps, group)
                _broadcast_buffers(self._ddp, group)
            for (parameter, _), step in zip(stepped, steps, strict=True):
                if parameter.grad is None:
                    parameter.grad = step
                elif parameter.grad.is_sparse:
                    parameter.grad = step + parameter.grad
                else:
                    parameter.grad += step
        return loss

    def __add__(self, other: "ClassGradients") -> "ClassGradients":
        """Return the gradients of both micro-batches as one batch, which has one sign."""
        if not isinstance(other, ClassGradients):
            return NotImplemented
        if list(map(id, self._parameters.values())) != list(map(id, other._parameters.values())):
            raise ValueError("Only gradients with respect to the same parameters can be added.")
        parts = self._parts + other._parts
        check_joinable([part.denominator for part in parts])
        classes = {
            label: _joined(
                [split._classes[label] for split in (self, other) if label in split._classes]
            )
            for label in sorted(self._classes | other._classes)
        }
        whole = _joined(parts) if self._whole or other._whole else None
        return dataclasses.replace(self, _classes=classes, _whole=whole)

    def __radd__(self, other: int) -> "ClassGradients":
        return self if other == 0 else NotImplemented


def _is_weightless(denominator: Denominator | None) -> bool:
    return denominator is not None and not denominator.value


def _shares(parts: Sequence[_Part]) -> list[float]:
    known = total_of([part.denominator for part in parts]) is not None
    weights = [
        part.denominator.value if known and part.denominator else part.rows for part in parts
    ]
    return [weight and weight / sum(weights) for weight in weights]


def _mean_loss(parts: Sequence[_Part]) -> Tensor:
    terms = [part.loss * share for part, share in zip(parts, _shares(parts), strict=True) if share]
    return torch.stack(terms).sum() if terms else parts[0].loss


def _joined(parts: Sequence[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    columns, shares = zip(*(part.gradient for part in parts), strict=True), _shares(parts)
    return _Part(
        sum(part.rows for part in parts),
        total_of([part.denominator for part in parts]),
        _mean_loss(parts),
        [_weighted_sum(column, shares) for column in columns],
    )


def _over_ranks(
    parts: Sequence[_Part], used: Sequence[bool], group: "dist.ProcessGroup"
) -> tuple[Tensor, float, list[bool]]:
    """Return the mean loss of all ranks, this rank's share in it, and what any rank has used."""
    loss, denominator = _mean_loss(parts), total_of([part.denominator for part in parts])
    rows, weight = sum(part.rows for part in parts), denominator.value if denominator else 0.0
    sparse = any(grad is not None and grad.is_sparse for part in parts for grad in part.gradient)
    value = 0.0 if _is_weightless(denominator) else loss.item()
    own = [sparse, denominator is None, rows, value * rows, weight, value * weight, *used]
    any_sparse, any_unknown, *totals = sum_numbers(own, group, loss.device)
    if any_sparse:
        raise ValueError("backward cannot add up sparse gradients across processes.")
    ours, total, loss_sum = (rows, *totals[:2]) if any_unknown else (weight, *totals[2:4])
    mean = loss.new_tensor(loss_sum / total if total else torch.nan)
    return mean, ours and ours / total, [use > 0 for use in totals[4:]]


def _weighted_sum(column: _Row, weights: Sequence[float]) -> Tensor | None:
    terms = [(grad, w) for grad, w in zip(column, weights, strict=True) if grad is not None and w]
    if not terms:
        return None
    terms.sort(key=lambda term: term[0].is_sparse)  # a dense sum can take sparse terms
    total = terms[0][0] * terms[0][1]
    for grad, weight in terms[1:]:
        total.add_(grad, alpha=weight)
    return total


def _step_for(parameter: Tensor, column: _Row, weights: Sequence[float]) -> Tensor:
    step = _weighted_sum(column, weights)
    if step is None:  # only other ranks used it
        return torch.zeros_like(parameter)
    if step.is_sparse or step.stride() == parameter.stride():
        return step
    return torch.empty_like(parameter).copy_(step)  # as autograd does, for fused optimizers


def _broadcast_buffers(ddp: DistributedDataParallel | None, group: "dist.ProcessGroup") -> None:
    """Do once a step what DDP does before every forward."""
    if ddp is not None and ddp.broadcast_buffers:
        for buffer in ddp.modules_buffers:
            dist.broadcast(buffer, group=group, group_src=0)


def class_gradients(
    loss_fn: Callable[[Tensor], Tensor],
    parameters: Parameters,
    labels: Labels,
    *,
    scaler: torch.amp.GradScaler | None = None,
) -> ClassGradients:
    """Take one gradient per class of a batch, with one forward and backward on each class's rows.

    ``loss_fn(rows)`` returns the mean loss over the rows with those indices, with any weights.
    ``parameters`` is a module or its parameters; frozen ones are left out and tied ones count once.
    ``.grad`` is not touched. With a ``scaler``, the gradients carry its scale, which changes no
    cosine. Rows with the label -100 belong to no class.

    The classes add up to the batch's gradient unless rows are coupled, as under BatchNorm. A loss
    that is not visibly a mean costs one more pass, over the whole batch.

    >>> weight, targets = torch.zeros(1, requires_grad=True), torch.tensor([1.0, 1.0, -4.0])
    >>> split = class_gradients(
    ...     lambda rows: (weight - targets[rows]).square().mean(), [weight], ["up", "up", "down"]
    ... )
    >>> split.labels, split.grads, split.loss
    (['down', 'up'], [[tensor([8.])], [tensor([-2.])]], tensor(6.))
    """
    trainable = trainable_parameters(parameters)
    members = rows_by_class(read_labels(labels, "labels"))
    if not members:
        raise ValueError("labels is empty: the batch has no row.")
    device = labels.device if isinstance(labels, Tensor) else "cpu"

    def part_of(rows: list[int], title: str) -> _Part:
        loss = loss_fn(torch.tensor(rows, device=device))
        check_loss(loss, "The result of loss_fn")
        denominator = read_denominator(loss, len(rows))
        gradient: _Row = [None] * len(trainable)
        if not _is_weightless(denominator):
            gradient = gradient_of(scaler.scale(loss) if scaler else loss, trainable, title)
        exact = loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        return _Part(len(rows), denominator, exact, gradient)

    with ddp_without_collectives() as wrappers, torch.enable_grad():
        classes = {label: part_of(rows, f"class {label!r}") for label, rows in members.items()}
        denominators, whole = [part.denominator for part in classes.values()], None
        if len(classes) > 1 and not add_up(denominators):
            whole = part_of(sorted(itertools.chain(*members.values())), "the whole batch")
    ddp = (
        parameters
        if isinstance(parameters, DistributedDataParallel)
        else next(iter(wrappers), None)
    )
    return ClassGradients(classes, whole, trainable, ddp)


def rows_by_class(labels: Sequence[Label]) -> dict[Label, list[int]]:
    members: dict[Label, list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        members[label].append(row)
    return dict(sorted(members.items()))


def gradient_of(loss: Tensor, parameters: dict[Any, Tensor], title: str) -> _Row:
    grads: _Row = ()
    if loss.requires_grad:
        # Backward follows the forward's types by itself.
        with torch.autocast(loss.device.type, enabled=False):
            grads = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    if all(grad is None for grad in grads):
        raise ValueError(
            f"The result of loss_fn for {title} does not depend on the parameters. "
            "Compute it from the model inside loss_fn, outside inference mode."
        )
    return grads
