"""The weight of each micro-batch and process in a step of ``FloodingTrainer``."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from floodingx_ext._training import (
    Checks,
    Denominator,
    are_alike,
    labels_of,
    model_kept,
    parts_add_up,
    read_loss,
    rows_by_class,
    take_rows,
    trainable_parameters,
)
from floodingx_ext._utils import replaced, sum_for_model, warn_caller

_CHECKED_ROWS, _MOST_CHECKED_BATCHES = 32, 8
_MIXED_STEP = (
    "The losses of one step had different forms, and some were already weighted by their "
    "denominators. From here on, they are averaged as Trainer averages them."
)

LossFn = Callable[[Any, int], Tensor]  # of a batch, with its number of items times a factor


class Weights:
    """Weighs by the loss's denominator if it was measured to add up, else as ``Trainer`` does."""

    def __init__(self, model: torch.nn.Module, loss_fn: LossFn):
        self._model, self._loss_fn = model, loss_fn
        self._checks = Checks()
        self._adds_up = self._can_measure = True
        self._divides_by_items: bool | None = None
        self._denominators: list[Denominator | None] = []
        self._weights: list[tuple[float, float]] = []  # as given, and as Trainer would give

    def begin_step(self, first: Any, samples: Callable[[], Iterable[Any]], is_split: bool) -> None:
        """``samples`` gives batches to measure on. Every process must call this."""
        self._denominators, self._weights = [], []
        if not is_split:
            return
        if self._divides_by_items is None:
            once, twice = (self._loss_on(first, factor) for factor in (1, 2))
            self._divides_by_items = abs(once - twice) > abs(once) / 100
        adds_up = self._adds_up and self._checks.adds_up(None, lambda: self._measure(samples))
        own = [not adds_up, not self._adds_up, 1]
        objecting, gave_up, ranks = sum_for_model(own, None, self._model)
        if 0 < gave_up < ranks:  # during the last step
            warn_caller(_MIXED_STEP)
        self._adds_up = not objecting

    def of(self, loss: Tensor, rows: int, items: Tensor) -> float:
        """Return the weight of the step's next micro-batch."""
        stock = items.item() if self._divides_by_items else 1.0
        if self._adds_up:
            self._denominators.append(own := read_loss(loss, rows)[1])
            if own and are_alike(self._denominators) and (self._can_measure or own.is_builtin):
                self._weights.append((own.value, stock))
                return own.value
            self._give_up()
        return stock * next((ours / theirs for ours, theirs in self._weights if ours and theirs), 1)

    def _give_up(self) -> None:
        self._adds_up = False
        if len({ours / theirs for ours, theirs in self._weights if ours and theirs}) > 1:
            warn_caller(_MIXED_STEP)

    def _loss_on(self, batch: Any, factor: int) -> float:
        with model_kept(self._model):
            return self._loss_fn(dict(batch), factor).item()

    def _measure(self, samples: Callable[[], Iterable[Any]]) -> bool:
        """Where that fails, as under FSDP, only torch's own loss functions are weighed."""
        model, self._can_measure = self._model, False
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                contextlib.suppress(TypeError, ValueError, LookupError, RuntimeError)
            )
            parameters = list(trainable_parameters(model).values())
            stack.enter_context(model_kept(model))
            for module in model.modules():
                if "Drop" in type(module).__name__:  # such as DropPath, which draws its own numbers
                    stack.enter_context(replaced(module, training=False))
            measured = 0
            for batch in itertools.islice(samples(), _MOST_CHECKED_BATCHES):
                if (rows := find_batch_size(batch)) > 1 and measured < _CHECKED_ROWS:
                    loss_of = functools.partial(self._loss_of_rows, batch, rows)
                    if not parts_add_up(loss_of, _two_parts(batch, rows), parameters):
                        return False
                    measured += rows
            self._can_measure = measured > 0
        return True

    def _loss_of_rows(self, batch: Any, size: int, rows: list[int]) -> Tensor:
        return self._loss_fn(take_rows(batch, torch.tensor(rows, device="cpu"), size), 1)


def _two_parts(batch: Any, size: int) -> list[list[int]]:
    """One class against the rest shows most. Failing that, the halves must do."""
    with contextlib.suppress(TypeError):
        first, *others = rows_by_class(labels_of(batch, 0)).values()
        if others:
            return [first, list(itertools.chain(*others))]
    return [list(range(size // 2)), list(range(size // 2, size))]
