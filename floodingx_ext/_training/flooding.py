"""Flooding for a whole run: a fixed level, or one that is found on the way."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from floodingx_ext._training.accumulation import AccumulationWatch
from floodingx_ext._training.batches import LabelField
from floodingx_ext._training.level_search import LevelSearch
from floodingx_ext._training.loss import is_below, reflected
from floodingx_ext._training.parameters import Patterns
from floodingx_ext._training.prober import PROBE_BATCHES, Prober
from floodingx_ext._training.running_sums import RunningSums
from floodingx_ext._utils import (
    Group,
    check_loss,
    check_model,
    check_state,
    checked_level,
    header,
    mean_over_ranks,
    uncompiled,
)

_METRICS = ("raw_loss", "flooded_loss", "reversed_share")


class Flooding:
    """Floods a training run at ``level``; with ``"auto"``, from the moment that the level is found.

    Call it once per optimizer step: ``flooding(loss).backward()``, or after the last backward of
    an accumulated batch ``flooding.reverse_gradients(loss)``. On several processes every rank must,
    and the mean over the ranks sets one sign for all.

    ``"auto"`` takes ``loss_fn``, ``batches`` and ``labels`` as the probe does. It keeps the first
    ``probe_batches`` of ``batches``, usually the training loader, and probes them every
    ``probe_every`` steps, by default four times per pass over ``batches``, watching
    ``parameters``. If accordance never turns, the run is never flooded, and ``search.result()``
    says why.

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
        parameters: Patterns | None = None,
        labels: LabelField = None,
    ):
        check_model(model)
        self._model, self._process_group = model, process_group
        self.level = fixed_level(level, "level")  # None while "auto" is still searching
        self.search = LevelSearch(patience, threshold=threshold)
        self._steps = 0
        self._since_metrics = RunningSums([0.0] * len(_METRICS))
        self._watch = AccumulationWatch(model)
        self._prober: Prober | None = None
        if self.level is None:
            if loss_fn is None or batches is None:
                raise ValueError('level="auto" needs loss_fn and batches to probe with.')
            self._prober = Prober(
                model,
                loss_fn,
                batches,
                probe_batches,
                probe_every,
                process_group,
                parameters,
                labels,
            )

    def __call__(self, loss: Tensor) -> Tensor:
        """Return the loss to call ``backward`` on, as :func:`flood` does. It is never read."""
        if torch.compiler.is_compiling():
            return uncompiled(self, loss)
        check_loss(loss, "loss")
        self._watch.note_call()
        is_reversed = self._step(loss).to(loss.device)
        return loss if self.level is None else reflected(loss, self.level, is_reversed)

    def reverse_gradients(self, loss: Tensor | float) -> bool:
        """Negate ``.grad`` if ``loss``, the whole batch's unscaled mean, is below the level.

        Call it before the optimizer's step; before or after clipping and unscaling makes no
        difference. Returns whether the step was reversed, and so waits for a loss on the device.
        """
        if not isinstance(loss, Tensor):
            loss = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
        check_loss(loss, "loss")
        grads = [p.grad for p in self._model.parameters() if p.grad is not None]
        if not grads:
            raise ValueError("No parameter has a .grad to reverse. Call this after backward.")
        is_reversed = bool(self._step(loss))
        if is_reversed:
            for grad in grads:
                grad.detach().neg_()
        return is_reversed

    def metrics(self) -> dict[str, float]:
        """Return means over the steps since the last call, and the level or the last accordance."""
        sums, steps = self._since_metrics.read()
        self._since_metrics = RunningSums([0.0] * len(_METRICS))
        metrics = {name: total / steps for name, total in zip(_METRICS, sums, strict=True) if steps}
        if self.level is not None:
            metrics["flood_level"] = self.level
        elif history := self.search.result().history:
            metrics["accordance"] = history[-1].accordance
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in types that JSON can hold."""
        sums, steps = self._since_metrics.read()
        return {
            **header("Flooding", 1),
            "found_level": self.level if self._prober else None,
            "steps": self._steps,
            "since_probe": self._prober.since_probe if self._prober else [0.0, 0],
            "since_metrics": {"steps": steps, **dict(zip(_METRICS, sums, strict=True))},
            "search": self.search.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A fixed level given to this object stays; "auto" takes the one found, if any."""
        check_state(state, "Flooding", 1, self.state_dict())
        self.search.load_state_dict(state["search"])
        if self._prober:
            self.level = state["found_level"]
            self._prober.since_probe = state["since_probe"]
        self._steps = state["steps"]
        sums = state["since_metrics"]
        self._since_metrics = RunningSums([sums[name] for name in _METRICS], sums["steps"])

    def _step(self, own_loss: Tensor) -> Tensor:
        """Count a step, and return whether it is reversed, without waiting for the device."""
        exact = torch.promote_types(own_loss.dtype, torch.float32)
        loss = own_loss.detach().reshape(()).to(exact, copy=True)  # the caller may change theirs
        loss = mean_over_ranks(loss, self._process_group, self._model)
        self._steps += 1
        prober = self._prober if self.level is None else None
        if prober and (reading := prober.observe(self._steps, loss)):
            self.search.update(**vars(reading))
            if (result := self.search.result()).source == "accordance":
                self.level = result.level
        is_reversed = is_below(loss, self.level)
        flooded = reflected(loss, self.level or 0, is_reversed)
        self._since_metrics.add(torch.stack([loss, flooded, is_reversed.to(loss.dtype)]))
        return is_reversed


def fixed_level(level: float | Literal["auto"], argument: str) -> float | None:
    if not isinstance(level, str):
        return checked_level(level, argument)
    if level != "auto":
        raise ValueError(f'{argument} must be a number or "auto", not {level!r}.')
    return None
