"""Takes one gradient per class of a batch, and finds out whether they add up to the batch's."""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import Label, Labels, read_labels
from floodingx_ext._training.additivity import Checks, parts_add_up
from floodingx_ext._training.denominators import Denominator, are_alike, is_total_of, read_loss
from floodingx_ext._training.graph import gradient_of, operations_of, uses_batch_statistics
from floodingx_ext._training.isolation import buffers_kept, model_kept
from floodingx_ext._training.parameters import Parameters, trainable_parameters
from floodingx_ext._training.split import ClassGradients, Part, is_weightless
from floodingx_ext._utils import check_loss, ddp_without_collectives, to_device, warn_caller


def class_gradients(
    loss_fn: Callable[[Tensor], Tensor],
    parameters: Parameters,
    labels: Labels,
    *,
    scaler: torch.amp.GradScaler | None = None,
    row_weights: Tensor | Sequence[float] | None = None,
) -> ClassGradients:
    """Take one gradient per class of a batch, with one forward and backward on each class's rows.

    ``loss_fn(rows)`` returns the loss over the rows with those indices. ``parameters`` is a module
    or its parameters; frozen ones are left out and tied ones count once. ``.grad`` is not touched.
    With a ``scaler``, the gradients carry its scale, which changes no cosine. Rows with the label
    -100 belong to no class.

    The classes serve as the batch's gradient if the loss ends in one of torch's means and was
    measured to add up, or if ``row_weights`` states that it is the mean of one term for each row,
    with those weights. Any other loss costs one more pass, over the whole batch.

    >>> weight, targets = torch.zeros(1, requires_grad=True), torch.tensor([1.0, 1.0, -4.0])
    >>> split = class_gradients(
    ...     lambda rows: (weight - targets[rows]).square().mean(), [weight], ["up", "up", "down"]
    ... )
    >>> split.labels, split.grads, split.loss
    (['down', 'up'], [[tensor([8.])], [tensor([-2.])]], tensor(6.))
    """
    trainable, values = trainable_parameters(parameters), read_labels(labels, "labels")
    if not (members := rows_by_class(values)):
        raise ValueError("labels is empty: the batch has no row.")
    stated = None if row_weights is None else _checked_weights(row_weights, len(values))
    device = labels.device if isinstance(labels, Tensor) else torch.device("cpu")
    model = parameters if isinstance(parameters, torch.nn.Module) else torch.nn.Module()
    passes = _Passes(loss_fn, model, trainable, device, scaler, stated)
    with ddp_without_collectives() as wrappers, torch.enable_grad():
        # The pass over the whole batch is the one that BatchNorm should learn from.
        with buffers_kept(_running_statistics(model) if len(members) > 1 else ()):
            classes = {c: passes.part(rows, f"class {c!r}") for c, rows in members.items()}
        whole, adds_up = passes.whole(list(members.values()), list(classes.values()))
    ddp = (
        parameters
        if isinstance(parameters, DistributedDataParallel)
        else next(iter(wrappers), None)
    )
    return ClassGradients(classes, whole, trainable, ddp, adds_up)


@dataclasses.dataclass
class _Passes:
    loss_fn: Callable[[Tensor], Tensor]
    model: torch.nn.Module  # an empty one if only its parameters are known
    parameters: dict[Any, Tensor]
    device: torch.device  # of the rows' indices
    scaler: torch.amp.GradScaler | None
    stated: list[float] | None
    operations: frozenset[str] = frozenset()

    def loss(self, rows: list[int]) -> Tensor:
        loss = self.loss_fn(to_device(torch.tensor(rows, device="cpu"), self.device))
        check_loss(loss, "The result of loss_fn")
        return loss

    def part(self, rows: list[int], title: str) -> Part:
        loss = self.loss(rows)
        self.operations = self.operations or operations_of(loss)
        if self.stated is None:
            denominator = read_loss(loss, len(rows))[1]
        else:
            denominator = Denominator([sum(self.stated[row] for row in rows)])
        gradient: Sequence[Tensor | None] = [None] * len(self.parameters)
        if not is_weightless(denominator):
            scaled = self.scaler.scale(loss) if self.scaler else loss
            gradient = gradient_of(scaled, self.parameters, title)
        exact = loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        return Part(len(rows), denominator, exact, gradient)

    def whole(self, rows: list[list[int]], classes: list[Part]) -> tuple[Part | None, bool]:
        """Return the whole batch's part if the classes cannot serve, and whether rows add up."""
        denominators = [part.denominator for part in classes]
        is_counted = all(own is not None and own.is_counted for own in denominators)
        adds_up = self._adds_up(rows, denominators)
        if len(classes) == 1 or (adds_up and (is_counted or self.stated is not None)):
            return None, adds_up
        whole = self.part(sorted(itertools.chain(*rows)), "the whole batch")
        # A denominator of the user's own may add up in one batch and not in the next.
        return whole, adds_up and is_total_of(whole.denominator, denominators)

    def _adds_up(self, rows: list[list[int]], denominators: list[Denominator | None]) -> bool:
        if uses_batch_statistics(self.operations):
            if len(rows) > 1:
                warn_caller(
                    "BatchNorm in training mode normalises each class by its own statistics, so "
                    "the class gradients say little. The step comes from one more pass, over the "
                    "whole batch. Pass the model as parameters to keep the classes out of the "
                    "running statistics, or measure with probe_accordance."
                )
            return False
        if self.stated is not None or not are_alike(denominators):
            return self.stated is not None
        checks = Checks.of(next(iter(self.parameters.values())))
        form = (_code_of(self.loss_fn), self.operations)
        weighted = [own for own in denominators if own is not None and own.value]
        if len(weighted) > 1:
            return checks.adds_up(form, lambda: self._measure(rows))
        # One class cannot show how the loss treats several.
        if (known := checks.known(form)) is None:
            return all(own.is_builtin for own in weighted) and len(rows) == 1
        return known and all(own.is_counted for own in weighted)

    def _measure(self, rows: list[list[int]]) -> bool:
        with model_kept(self.model):
            return parts_add_up(self.loss, rows, list(self.parameters.values()))


def _code_of(function: Any) -> object:
    """A loop makes its closure anew in each step, but from the same code."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


def _running_statistics(model: torch.nn.Module) -> list[Tensor]:
    norms = (m for m in model.modules() if m.training and getattr(m, "track_running_stats", False))
    return [buffer for norm in norms for buffer in norm.buffers()]


def _checked_weights(row_weights: Any, rows: int) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        listed = row_weights.tolist() if hasattr(row_weights, "tolist") else row_weights
        weights = list(map(float, listed))
        if len(weights) == rows and all(0 <= weight < math.inf for weight in weights):
            return weights
    raise ValueError(f"row_weights must be {rows} finite numbers of at least 0, one for each row.")


def rows_by_class(labels: Sequence[Label]) -> dict[Label, list[int]]:
    members: dict[Label, list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        members[label].append(row)
    return dict(sorted(members.items()))
