"""Flooding for a whole run: a fixed level, or one that is found on the way."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from floodingx_ext._accordance import uncompiled
from floodingx_ext._batches import labels_of
from floodingx_ext._class_gradients import trainable_parameters
from floodingx_ext._flooding import check_loss, checked_count, checked_level
from floodingx_ext._level_search import LevelSearch
from floodingx_ext._probe import NoPairError, check_model, probe_accordance, random_state_kept
from floodingx_ext._processes import Group, resolve_group, sum_numbers
from floodingx_ext._state import check_state, header
from floodingx_ext._warn import warn_caller

PROBES_PER_EPOCH = 4
PROBE_BATCHES = 8
_SUMS = ("steps", "raw_loss", "flooded_loss", "reversed_share")


class Flooding:
    """Floods a training run at ``level``; with ``"auto"``, from the moment that the level is found.

    Call it once per optimizer step: ``flooding(loss).backward()``, or after the last backward of
    an accumulated batch ``flooding.reverse_gradients(loss)``. On several processes every rank must,
    and the mean over the ranks sets one sign for all.

    ``"auto"`` needs ``loss_fn`` and ``batches`` as for :func:`probe_accordance`. It keeps the first
    ``probe_batches`` of ``batches``, usually the training loader, and probes them every
    ``probe_every`` steps, by default four times per pass over ``batches``. If accordance never
    turns, the run is never flooded, and ``search.result()`` says why.

    >>> flooding = Flooding(torch.nn.Linear(1, 1), 0.25)
    >>> flooding(torch.tensor(0.125)), flooding(torch.tensor(0.5))
    (tensor(0.3750), tensor(0.5000))
    >>> flooding.metrics()
    {'raw_loss': 0.3125, 'flooded_loss': 0.4375, 'reversed_share': 0.5, 'flood_level': 0.25}
    """

    def __init__(
        self,
        model: torch.nn.Module,
        level: float | Literal["auto"],
        *,
        loss_fn: Callable[[Any], Tensor] | None = None,
        batches: Iterable[Any] | None = None,
        probe_every: int | None = None,
        probe_batches: int = PROBE_BATCHES,
        patience: int = 3,
        threshold: float = 0.0,
        process_group: Group = None,
    ):
        check_model(model)
        self._model, self._process_group = model, process_group
        self.level = fixed_level(level, "level")  # None while "auto" is still searching
        self.search = LevelSearch(patience, threshold=threshold)
        self._is_auto = self.level is None
        self._steps = 0
        self._since_probe = [0.0, 0]  # the sum of the finite losses, and their number
        self._since_metrics = dict.fromkeys(_SUMS, 0.0)
        if not self._is_auto:
            return
        if loss_fn is None or batches is None:
            raise ValueError('level="auto" needs loss_fn and batches to probe with.')
        if probe_every is None:
            if not (length := operator.length_hint(batches)):
                raise ValueError("batches is empty, or has no length and so needs probe_every.")
            probe_every = max(length // PROBES_PER_EPOCH, 1)
        trainable_parameters(model)  # refuses FSDP now, not at the first probe
        self._loss_fn = loss_fn
        self._probe_every = checked_count(probe_every, "probe_every", least=1)
        self._batches = _draw(
            model, batches, checked_count(probe_batches, "probe_batches", least=2)
        )

    def __call__(self, loss: Tensor) -> Tensor:
        """Return the loss to call ``backward`` on, as :func:`flood` does."""
        if torch.compiler.is_compiling():
            return uncompiled(self, loss)
        check_loss(loss, "loss")
        is_reversed = self._step(loss.item())
        return 2 * (self.level or 0) - loss if is_reversed else loss

    def reverse_gradients(self, loss: Tensor | float) -> bool:
        """Negate ``.grad`` if ``loss``, the whole batch's unscaled mean, is below the level.

        Call it before the optimizer's step; before or after clipping and unscaling makes no
        difference. Returns whether the step was reversed.
        """
        if isinstance(loss, Tensor):
            check_loss(loss, "loss")
            loss = loss.item()
        grads = [p.grad for p in self._model.parameters() if p.grad is not None]
        if not grads:
            raise ValueError("No parameter has a .grad to reverse. Call this after backward.")
        is_reversed = self._step(float(loss))
        if is_reversed:
            for grad in grads:
                grad.detach().neg_()
        return is_reversed

    def metrics(self) -> dict[str, float]:
        """Return means over the steps since the last call, and the level or the last accordance."""
        sums, self._since_metrics = self._since_metrics, dict.fromkeys(_SUMS, 0.0)
        steps = sums.pop("steps")
        metrics = {name: total / steps for name, total in sums.items()} if steps else {}
        if self.level is not None:
            metrics["flood_level"] = self.level
        elif history := self.search.result().history:
            metrics["accordance"] = history[-1].accordance
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in types that JSON can hold."""
        return {
            **header("Flooding", 1),
            "found_level": self.level if self._is_auto else None,
            "steps": self._steps,
            "since_probe": list(self._since_probe),
            "since_metrics": dict(self._since_metrics),
            "search": self.search.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A fixed level given to this object stays; "auto" takes the one found, if any."""
        check_state(state, "Flooding", 1, self.state_dict())
        self.search.load_state_dict(state["search"])
        if self._is_auto:
            self.level = state["found_level"]
        self._steps = state["steps"]
        self._since_probe = list(state["since_probe"])
        self._since_metrics = dict(state["since_metrics"])

    def _sum_over_ranks(self, *numbers: float) -> list[float]:
        group = resolve_group(self._process_group, self._model)
        if group is None:
            return list(numbers)
        return sum_numbers(numbers, group, next(self._model.parameters()).device)

    def _step(self, own_loss: float) -> bool:
        total, ranks = self._sum_over_ranks(own_loss, 1)
        loss = total / ranks
        self._steps += 1
        if self.level is None:
            if math.isfinite(loss):
                self._since_probe = [self._since_probe[0] + loss, self._since_probe[1] + 1]
            if self._steps % self._probe_every == 0 and self._since_probe[1]:
                self._probe()
        is_reversed = self.level is not None and loss < self.level
        if math.isfinite(loss):
            flooded = 2 * (self.level or 0) - loss if is_reversed else loss
            for name, value in zip(_SUMS, (1, loss, flooded, is_reversed), strict=True):
                self._since_metrics[name] += value
        return is_reversed

    def _probe(self) -> None:
        try:
            probe = probe_accordance(self._model, self._loss_fn, self._batches)
            own: tuple[float, ...] = (1, probe.accordance, probe.standard_error**2)
        except NoPairError as error:  # no reason to lose the run, or to leave other ranks waiting
            warn_caller(f"The probe at step {self._steps} gave no reading: {error}")
            own = (0, 0, 0)
        ranks, accordance, variance = self._sum_over_ranks(*own)
        if not ranks:
            return
        loss = self._since_probe[0] / self._since_probe[1]
        self._since_probe = [0.0, 0]
        error_bar = math.sqrt(variance) / ranks
        self.search.update(self._steps, loss, accordance / ranks, standard_error=error_bar)
        result = self.search.result()
        if result.source == "accordance":
            self.level = result.level


def fixed_level(level: float | Literal["auto"], argument: str) -> float | None:
    if not isinstance(level, str):
        return checked_level(level, argument)
    if level != "auto":
        raise ValueError(f'{argument} must be a number or "auto", not {level!r}.')
    return None


def _draw(model: torch.nn.Module, batches: Iterable[Any], count: int) -> list[Any]:
    if isinstance(batches, Iterator):
        raise TypeError(
            "batches is an iterator, which probing would use up. Pass a loader or list."
        )
    with random_state_kept(model):
        torch.default_generator.manual_seed(0)  # so that a resumed run probes the same batches
        drawn = list(itertools.islice(batches, count))
    classes = {label for index, batch in enumerate(drawn) for label in labels_of(batch, index)}
    if len(drawn) < 2 or len(classes) < 2:
        raise ValueError(
            f"The first {len(drawn)} of batches hold {len(classes)} classes, but a probe needs two "
            "batches and two classes. Shuffle the rows, or raise probe_batches."
        )
    return drawn
