"""From the course of accordance to a flood level."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsFloat

from torch import Tensor

from floodingx_ext._training import plots
from floodingx_ext._utils import check_state, checked_count, header

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Where accordance must rise past, as a share of its value before any learning, -1 / (classes - 1).
RULES = {"zero": 0.0, "three-quarters": 0.25}
_FALLBACK_RULE = "three-quarters"


def rule_threshold(rule: str, classes: int) -> float:
    return 0.0 - RULES[rule] / (classes - 1)


class Losses(NamedTuple):
    step: int
    training: float
    validation: float


@dataclasses.dataclass(frozen=True)
class Reading:
    """Accordance at one step, with the mean training loss since the reading before it."""

    step: int
    loss: float
    accordance: float
    standard_error: float | None = None
    validation_loss: float | None = None


@dataclasses.dataclass(frozen=True)
class LevelResult:
    """``source`` says what the level rests on. Where it is None, so are the three numbers."""

    source: Literal["accordance", "validation loss", "training loss"] | None
    level: float | None
    low: float | None
    high: float | None
    explanation: str
    history: tuple[Reading, ...] = dataclasses.field(repr=False)
    threshold: float = dataclasses.field(default=0.0, repr=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the losses and accordance with matplotlib, and save the figure to ``path``."""
        return plots.draw_search(list(map(vars, self.history)), vars(self), path)

    def __str__(self) -> str:
        if self.source is None:
            return f"No flood level. {self.explanation}"
        return (
            f"Flood level {self.level:.3g} (range {self.low:.3g} to {self.high:.3g}), "
            f"from {self.source}. {self.explanation}"
        )


class LevelSearch:
    """Finds the flood level from readings of an unflooded run, several an epoch.

    Overfitting sets in where accordance turns from negative to positive and stays there. The
    training losses on either side bound the level, and their geometric mean is recommended. To
    count, the turn must have lasted ``patience`` readings, and where they have standard errors,
    their mean must lie two of its standard errors above zero. ``threshold`` takes the place of
    zero: -0.25 / (classes - 1) is the three-quarters rule, which turns earlier and more often.

    >>> search = LevelSearch()
    >>> for reading in [(1, 0.5, -0.7), (2, 0.16, -0.1), (3, 0.04, 0.2), (4, 0.01, 0.4)]:
    ...     search.update(*reading)
    >>> result = search.result()
    >>> result.low, result.level, result.high
    (0.04, 0.08, 0.16)
    """

    def __init__(self, patience: int = 2, *, threshold: float = 0.0):
        self._threshold = _number(threshold, "threshold", -1, 1)
        self._patience = checked_count(patience, "patience", least=2)
        self._history: list[Reading] = []

    def update(
        self,
        step: int,
        loss: SupportsFloat,
        accordance: SupportsFloat,
        *,
        standard_error: SupportsFloat | None = None,
        validation_loss: SupportsFloat | None = None,
    ) -> None:
        """Add a reading. ``loss`` is the raw training loss, best averaged since the last one."""
        step = checked_count(step, "step", least=0)
        if self._history and step <= self._history[-1].step:
            raise ValueError(
                f"step is {step}, but must rise: the last was {self._history[-1].step}."
            )
        if standard_error is not None and standard_error != standard_error:
            standard_error = None  # a probe of two batches has none
        self._history.append(
            Reading(
                step,
                _number(loss, "loss"),
                _number(accordance, "accordance", -1, 1),
                None if standard_error is None else _number(standard_error, "standard_error"),
                None if validation_loss is None else _number(validation_loss, "validation_loss"),
            )
        )

    def result(self) -> LevelResult:
        """Return what the readings so far show. Later readings can overturn it."""
        history = tuple(self._history)
        turn = len(history)
        while turn > 0 and history[turn - 1].accordance > self._threshold:
            turn -= 1
        objection = self._objection(history[:turn], history[turn:])
        if objection is not None:
            result = _from_validation_loss(history, objection)
            return dataclasses.replace(result, threshold=self._threshold)
        before, after = history[turn - 1], history[turn]
        low, high = sorted((before.loss, after.loss))
        turned = f"rose above {self._threshold:.3g}" if self._threshold else "turned positive"
        explanation = (
            f"Accordance {turned} between steps {before.step} and {after.step}, "
            f"and has stayed so for {len(history) - turn} readings."
        )
        level = math.sqrt(low * high) or high / 2
        return LevelResult("accordance", level, low, high, explanation, history, self._threshold)

    def _objection(self, earlier: Sequence[Reading], turned: Sequence[Reading]) -> str | None:
        threshold = self._threshold
        line = f"{threshold:.3g}" if threshold else "zero"
        high, low = (f"above {line}", f"below {line}") if threshold else ("positive", "negative")
        if not turned:
            if not earlier:
                return "There are no readings."
            if all(reading.accordance <= threshold for reading in earlier):
                return (
                    f"Accordance never turned {high}, and was last {earlier[-1].accordance:+.3g}."
                )
            return f"Accordance was {high} for a while, but did not stay so."
        if all(reading.accordance >= threshold for reading in earlier):
            return f"Accordance was never {low}, so it has no turn to {high}."
        if len(turned) < self._patience:
            return (
                f"Accordance has been {high} for only {len(turned)} of the "
                f"{self._patience} readings that a turn must last."
            )
        noise = math.hypot(*(reading.standard_error or 0 for reading in turned))
        if sum(reading.accordance - threshold for reading in turned) <= 2 * noise:
            return f"Accordance is {high}, but within two standard errors of {line}."
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the readings, in types that JSON can hold."""
        return {**header("LevelSearch", 1), "history": list(map(dataclasses.asdict, self._history))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, "LevelSearch", 1, ["history"])
        loaded = LevelSearch()
        for reading in state["history"]:
            loaded.update(**reading)
        self._history = loaded._history


def _around_best(losses: Sequence[Losses]) -> tuple[int, float, float, float] | None:
    """Return the step of the lowest validation loss, and the training loss at and around it."""
    best = min(range(len(losses)), key=lambda index: losses[index].validation, default=-1)
    if best == len(losses) - 1:
        return None
    near = [each.training for each in losses[max(best - 1, 0) : best + 2]]
    return losses[best].step, losses[best].training, min(near), max(near)


def _from_validation_loss(history: tuple[Reading, ...], objection: str) -> LevelResult:
    losses = [
        Losses(r.step, r.loss, r.validation_loss) for r in history if r.validation_loss is not None
    ]
    if not (found := _around_best(losses)):
        explanation = f"{objection} Validation loss has not turned either." if losses else objection
        return LevelResult(None, None, None, None, explanation, history)
    explanation = (
        f"{objection} This is not the accordance criterion: these are the training losses around "
        f"step {found[0]}, where validation loss was lowest."
    )
    return LevelResult("validation loss", *found[1:], explanation, history)


def level_by_any_rule(
    readings: Sequence[Reading],
    losses: Sequence[Losses],
    final_loss: float,
    rule: str,
    patience: int,
    classes: int,
) -> tuple[str, LevelResult]:
    """Try ``rule``, the three-quarters rule, the lowest validation loss, and the final loss."""
    remarks = ""
    for name in dict.fromkeys((rule, _FALLBACK_RULE)):
        search = LevelSearch(patience, threshold=rule_threshold(name, classes))
        for reading in readings:
            search.update(**vars(dataclasses.replace(reading, validation_loss=None)))
        if (result := search.result()).source is not None:
            remarks += f"The {name} rule gave the level: {result.explanation}"
            return name, dataclasses.replace(result, explanation=remarks)
        remarks += f"The {name} rule gave no level: {result.explanation} "
    if found := _around_best(losses):
        remarks += "The level is the training loss where validation loss was lowest."
        return "validation-loss", LevelResult("validation loss", *found[1:], remarks, ())
    remarks += (
        "Validation loss had no minimum either, so the level is the final training loss. The "
        "model had not begun to overfit, and few steps will be flooded: try more epochs."
    )
    return "final-loss", LevelResult(
        "training loss", final_loss, final_loss, final_loss, remarks, ()
    )


def _number(value: SupportsFloat, argument: str, low: float = 0, high: float = math.inf) -> float:
    if not hasattr(value, "__float__") or (isinstance(value, Tensor) and value.numel() != 1):
        raise TypeError(f"{argument} must be one number, not a {type(value).__name__}.")
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not (math.isfinite(number) and low <= number <= high):
        raise ValueError(f"{argument} must be finite and in [{low}, {high}], not {number}.")
    return number
