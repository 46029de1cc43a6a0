"""Flooding for a whole run: a fixed level, or one that is found on the way."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from floodingx_ext._flooding.accumulation import GradientWatch, LossWatch
from floodingx_ext._flooding.level_search import LevelSearch, Threshold
from floodingx_ext._flooding.loss import reflected
from floodingx_ext._flooding.prober import PROBE_BATCHES, Prober
from floodingx_ext._flooding.running_sums import RunningSums
from floodingx_ext._model import LabelField, Patterns
from floodingx_ext._probe import leaves_of
from floodingx_ext._utils import (
    Group,
    check_loss,
    check_model,
    check_state,
    checked_level,
    header,
    is_below,
    mean_over_ranks,
    uncompiled,
    warn_caller,
)

PATIENCE = 3

_METRICS = ("raw_loss", "flooded_loss", "reversed_share")


class Flooding:
    """Floods a training run at ``level``; with ``"auto"``, from the moment that the level is found.

    Call it once per optimizer step: ``flooding(loss).backward()``, or after the last backward of
    an accumulated batch ``flooding.reverse_gradients(loss)``. On several processes every rank must,
    and the mean over the ranks sets one sign for all.

    ``"auto"`` takes ``loss_fn``, ``batches`` and ``labels`` as the probe does. It keeps the first
    ``probe_batches`` of ``batches``, usually the training loader, and probes them every
    ``probe_every`` steps, by default four times per pass over ``batches``, watching
    ``parameters``. It floods once accordance has turned positive, at the training loss of that
    turn. A run without a turn stays plain, and ``search.result()`` says why. A fixed level with
    ``loss_fn`` and ``batches`` is probed likewise, for the whole run.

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
        patience: int = PATIENCE,
        threshold: Threshold = None,
        process_group: Group = None,
        parameters: Patterns | None = None,
        labels: LabelField = None,
    ):
        check_model(model)
        self._model, self._process_group = model, process_group
        self.level = fixed_level(level, "level")  # None while "auto" is still searching
        self._is_auto = self.level is None
        self.search = LevelSearch(patience, threshold=threshold)
        self._steps = 0
        self._has_reversed = False  # in reverse_gradients, which alone waits to learn that
        self._since_metrics = RunningSums([0.0] * len(_METRICS))
        self._new_accordance: float | None = None  # a reading that `metrics` has not yet given
        self._loss_watch, self._gradient_watch = LossWatch(), GradientWatch()
        self._prober: Prober | None = None
        given = probe_options_given(
            loss_fn=loss_fn,
            batches=batches,
            probe_every=probe_every,
            probe_batches=probe_batches,
            patience=patience,
            threshold=threshold,
            parameters=parameters,
            labels=labels,
        )
        if self._is_auto or given:
            if loss_fn is None or batches is None:
                cause = 'level="auto"' if self._is_auto else f"{given[0]} is for the probe, which"
                raise ValueError(f"{cause} needs loss_fn and batches.")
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
        is_reversed = self._step(loss).to(loss.device)
        flooded = reflected(loss, self.level or 0, is_reversed)
        self._loss_watch.watch(flooded, self._model)
        return flooded

    def reverse_gradients(self, loss: Tensor | float) -> bool:
        """Negate ``.grad`` if ``loss``, the whole batch's unscaled mean, is below the level.

        Call it before ``optimizer.step`` or ``scaler.step``; before or after clipping and unscaling
        makes no difference. It acts on the model's parameters, and on any others that the graph of
        ``loss`` reaches. Returns whether the step was reversed, and so waits for the device.
        """
        if not isinstance(loss, Tensor):
            loss = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
        # The gradients of the model's parameters are views of those of FSDP's flat ones.
        leaves = [leaf for leaf in leaves_of(loss) if not hasattr(leaf, "_fsdp_flattened")]
        return self._reverse(loss, leaves)

    def _reverse(self, loss: Tensor, others: Iterable[Tensor]) -> bool:
        """``others`` are the loss's parameters, which the model may lack."""
        check_loss(loss, "loss")
        parameters = list({id(p): p for p in (*self._model.parameters(), *others)}.values())
        grads = [p.grad for p in parameters if p.grad is not None]
        if not grads:
            raise ValueError("No parameter has a .grad to reverse. Call this after backward.")
        self._gradient_watch.check_step_is_new()
        is_reversed = bool(self._step(loss))
        if is_reversed:
            self._has_reversed = True
            for grad in grads:
                grad.detach().neg_()
        if self.level != 0:  # a baseline reverses nothing
            self._gradient_watch.watch(parameters)
        return is_reversed

    def metrics(self) -> dict[str, float]:
        """Return means over the steps since the last call, the level, and any new accordance."""
        sums, steps = self._since_metrics.read()
        self._since_metrics = RunningSums([0.0] * len(_METRICS))
        metrics = {name: total / steps for name, total in zip(_METRICS, sums, strict=True) if steps}
        if self.level is not None:
            metrics["flood_level"] = self.level
        if self._new_accordance is not None:
            metrics["accordance"], self._new_accordance = self._new_accordance, None
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in types that JSON can hold."""
        sums, steps = self._since_metrics.read()
        return {
            **header("Flooding", 1),
            "found_level": self.level if self._is_auto else None,
            "steps": self._steps,
            "has_reversed": self._has_reversed,
            "since_probe": self._prober.since_probe if self._prober else [0.0, 0],
            "since_metrics": {
                "steps": steps,
                "accordance": self._new_accordance,
                **dict(zip(_METRICS, sums, strict=True)),
            },
            "search": self.search.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A fixed level given to this object stays; "auto" takes the one found, if any."""
        check_state(state, "Flooding", 1, self.state_dict().keys() - {"has_reversed"})
        self.search.load_state_dict(state["search"])
        if self._is_auto:
            self.level = state["found_level"]
        if self._prober:
            self._prober.since_probe = state["since_probe"]
        self._steps = state["steps"]
        self._has_reversed = state.get("has_reversed", self.level is not None)
        sums = state["since_metrics"]
        self._since_metrics = RunningSums([sums[name] for name in _METRICS], sums["steps"])
        self._new_accordance = sums.get("accordance")

    def _step(self, own_loss: Tensor) -> Tensor:
        """Count a step, and return whether it is reversed, without waiting for the device."""
        exact = torch.promote_types(own_loss.dtype, torch.float32)
        loss = own_loss.detach().reshape(()).to(exact, copy=True)  # the caller may change theirs
        loss = mean_over_ranks(loss, self._process_group, self._model)
        self._steps += 1
        prober = None if self._is_auto and self.level is not None else self._prober
        if prober and (reading := prober.observe(self._steps, loss)):
            self.search.update(**vars(reading))
            self._new_accordance = reading.accordance
            if self._is_auto and (result := self.search.result()).is_settled:
                self.level = result.level
        is_reversed = is_below(loss, self.level)
        flooded = reflected(loss, self.level or 0, is_reversed)
        self._since_metrics.add(torch.stack([loss, flooded, is_reversed.to(loss.dtype)]))
        return is_reversed


def warn_if_unflooded(flooding: Flooding) -> None:
    """For the end of a run that calls ``reverse_gradients``. A level of 0 means a baseline."""
    if flooding._has_reversed or flooding.level == 0:
        return
    if flooding.level is not None:
        cause = f"The loss never fell below the level of {flooding.level:.3g}."
    elif (result := flooding.search.result()).level is None:
        cause = result.explanation
    else:
        cause = f"Its level had not settled. To flood a second run, pass that level. {result}"
    warn_caller(f"This run was never flooded, so it equals plain training. {cause}")


def probe_options_given(**options: Any) -> list[str]:
    """Return the names of those of Flooding's options that differ from their defaults."""
    defaults = {"probe_batches": PROBE_BATCHES, "patience": PATIENCE}
    return [
        name
        for name, value in options.items()
        if (value != defaults[name] if name in defaults else value is not None)
    ]


def fixed_level(level: float | Literal["auto"], argument: str) -> float | None:
    if not isinstance(level, str):
        return checked_level(level, argument)
    if level != "auto":
        raise ValueError(f'{argument} must be a number or "auto", not {level!r}.')
    return None
