"""One gradient per class, and the flooded training step that they add up to."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import Label, Labels, is_sharded, read_labels
from floodingx_ext._utils import (
    Group,
    check_loss,
    checked_level,
    ddp_without_collectives,
    resolve_group,
    sum_numbers,
    sum_over_ranks,
)

Parameters: TypeAlias = (
    torch.nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
)
_Row: TypeAlias = Sequence[Tensor | None]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClassGradients:
    """What :func:`class_gradients` returns. Add micro-batches with ``+`` or ``sum``."""

    labels: list[Label]
    counts: list[int]  # rows per class
    loss: Tensor  # the mean over this process's rows, unflooded and unscaled
    _rows: list[_Row]
    _parameters: dict[Any, Tensor]
    _ddp: DistributedDataParallel | None

    @property
    def grads(self) -> list[Any]:
        """One gradient per label: dicts where the parameters came with names, else lists."""
        if isinstance(next(iter(self._parameters)), str):
            return [dict(zip(self._parameters, row, strict=True)) for row in self._rows]
        return [list(row) for row in self._rows]

    def backward(self, flood_level: float | None = None, *, process_group: Group = None) -> Tensor:
        """Add to ``.grad`` what ``flood(loss, flood_level).backward()`` would; return the raw loss.

        On several processes every rank must call this. The loss is then the mean over all ranks'
        rows, and every rank gets the same gradient. ``process_group=False`` keeps it local.
        """
        level = 0.0 if flood_level is None else checked_level(flood_level, "flood_level")
        parameters = list(self._parameters.values())
        columns = list(zip(*self._rows, strict=True))
        group = resolve_group(process_group, self._ddp)
        loss, rows = self.loss, float(sum(self.counts))
        used = [any(grad is not None for grad in column) for column in columns]
        if group is not None:
            sparse = any(grad is not None and grad.is_sparse for row in self._rows for grad in row)
            own = [loss.item() * rows, rows, sparse, *used]
            total, rows, any_sparse, *uses = sum_numbers(own, group, parameters[0].device)
            if any_sparse:
                raise ValueError("backward cannot add up sparse gradients across processes.")
            loss, used = loss.new_tensor(total / rows), [use > 0 for use in uses]

        # Reading the loss waits for the device, which costs less than a pass to apply the sign.
        sign = -1 if flood_level is not None and loss < level else 1
        weights = [sign * count / rows for count in self.counts]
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
        parts: dict[Label, list[tuple[int, _Row]]] = defaultdict(list)
        for split in (self, other):
            for label, count, row in zip(split.labels, split.counts, split._rows, strict=True):
                parts[label].append((count, row))
        labels = sorted(parts)
        counts = [sum(count for count, _ in parts[label]) for label in labels]
        rows: list[_Row] = []
        for label, total in zip(labels, counts, strict=True):
            weights = [count / total for count, _ in parts[label]]
            columns = zip(*(row for _, row in parts[label]), strict=True)
            rows.append([_weighted_sum(column, weights) for column in columns])
        loss = self.loss.lerp(other.loss, sum(other.counts) / sum(counts))
        return dataclasses.replace(self, labels=labels, counts=counts, loss=loss, _rows=rows)

    def __radd__(self, other: int) -> "ClassGradients":
        return self if other == 0 else NotImplemented


def _weighted_sum(column: _Row, weights: Sequence[float]) -> Tensor | None:
    terms = [(grad, w) for grad, w in zip(column, weights, strict=True) if grad is not None]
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

    ``loss_fn(rows)`` returns the mean loss over the rows with those indices. ``parameters`` is a
    module or its parameters; frozen ones are left out and tied ones count once. ``.grad`` is not
    touched. With a ``scaler``, the gradients carry its scale, which changes no cosine.

    The classes add up to the batch's gradient unless rows are coupled, as under BatchNorm.

    >>> weight, targets = torch.zeros(1, requires_grad=True), torch.tensor([1.0, 1.0, -4.0])
    >>> split = class_gradients(
    ...     lambda rows: (weight - targets[rows]).square().mean(), [weight], ["up", "up", "down"]
    ... )
    >>> split.labels, split.grads, split.loss
    (['down', 'up'], [[tensor([8.])], [tensor([-2.])]], tensor(6.))
    """
    trainable = trainable_parameters(parameters)
    members: dict[Label, list[int]] = defaultdict(list)
    for row, label in enumerate(read_labels(labels, "labels")):
        members[label].append(row)
    if not members:
        raise ValueError("labels is empty: the batch has no row.")
    classes = sorted(members)
    counts = [len(members[label]) for label in classes]
    device = labels.device if isinstance(labels, Tensor) else "cpu"

    rows: list[_Row] = []
    losses = []
    with ddp_without_collectives() as wrappers, torch.enable_grad():
        for label, count in zip(classes, counts, strict=True):
            loss = loss_fn(torch.tensor(members[label], device=device))
            check_loss(loss, "The result of loss_fn")
            rows.append(_gradient(scaler.scale(loss) if scaler else loss, trainable, label))
            exact = loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
            losses.append(exact * (count / sum(counts)))
    ddp = (
        parameters
        if isinstance(parameters, DistributedDataParallel)
        else next(iter(wrappers), None)
    )
    return ClassGradients(classes, counts, torch.stack(losses).sum(), rows, trainable, ddp)


def _gradient(loss: Tensor, parameters: dict[Any, Tensor], label: Label) -> _Row:
    grads: _Row = ()
    if loss.requires_grad:
        # Backward follows the forward's types by itself.
        with torch.autocast(loss.device.type, enabled=False):
            grads = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    if all(grad is None for grad in grads):
        raise ValueError(
            f"The result of loss_fn for class {label!r} does not depend on the parameters. "
            "Compute it from the model inside loss_fn, outside inference mode."
        )
    return grads


def trainable_parameters(parameters: Parameters) -> dict[Any, Tensor]:
    """Return each parameter that needs a gradient once, by its name or else by its position."""
    items: Iterable[Any] = parameters  # type: ignore[assignment]
    if isinstance(parameters, torch.nn.Module):
        is_ddp = isinstance(parameters, DistributedDataParallel)
        items = (parameters.get_submodule("module") if is_ddp else parameters).named_parameters()
    elif isinstance(parameters, Mapping):
        items = parameters.items()
    elif isinstance(parameters, Tensor):
        items = [parameters]
    found: dict[int, tuple[Any, Tensor]] = {}
    for index, item in enumerate(items):
        name, parameter = item if isinstance(item, tuple) and len(item) == 2 else (index, item)
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameters[{name!r}] is a {type(parameter).__name__}, not a tensor.")
        if is_sharded(parameter) or getattr(parameter, "_fsdp_flattened", False):
            raise TypeError(
                f"parameters[{name!r}] is sharded by FSDP, which gives gradients only through "
                "backward. Run one backward per class on every rank, and pass clones of .grad to "
                "accordance."
            )
        if parameter.requires_grad:
            found.setdefault(id(parameter), (name, parameter))
    if not found:
        raise ValueError(
            "parameters holds no tensor that requires a gradient. "
            "An iterator such as model.parameters() can be used only once."
        )
    return dict(found.values())
