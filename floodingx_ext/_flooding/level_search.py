"""From the course of accordance to a flood level."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsFloat

from torch import Tensor

from floodingx_ext._flooding import plots
from floodingx_ext._flooding.reading import Reading
from floodingx_ext._flooding.rise import find_rise
from floodingx_ext._utils import check_state, checked_count, header

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RISE = "rise"
# Where accordance must rise past, as a share of its value before any learning, -1 / (classes - 1).
_THRESHOLDS = {"zero": 0.0, "three-quarters": 0.25}
RULES = (RISE, *_THRESHOLDS)
_FALLBACK_RULE = "three-quarters"
_SETTLED_SPAN = 4  # a wider range would leave the tuning runs few steps to flood


def rule_threshold(rule: str, classes: int) -> float | None:
    return None if rule == RISE else 0.0 - _THRESHOLDS[rule] / (classes - 1)


class Losses(NamedTuple):
    step: int
    training: float
    validation: float


@dataclasses.dataclass(frozen=True)
class LevelResult:
    """``source`` says what the level rests on. Where it is None, so are the three numbers."""

    source: Literal["accordance", "validation loss", "training loss"] | None
    level: float | None
    low: float | None
    high: float | None
    explanation: str
    history: tuple[Reading, ...] = dataclasses.field(repr=False)
    threshold: float | None = dataclasses.field(default=None, repr=False)
    has_turned: bool = dataclasses.field(default=False, repr=False)  # so the range is complete

    @property
    def is_settled(self) -> bool:
        """Whether one run should flood now, since it cannot wait for the end of the range."""
        if self.threshold is not None or self.low is None or self.high is None:
            return self.has_turned
        return self.has_turned or _SETTLED_SPAN * self.low <= self.high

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

    The range spans the training losses from where accordance clearly leaves its floor to where it
    turns positive, or to the last reading. It stays below half of the loss of guessing. The level
    is the geometric mean of its ends. A rise or a turn must have lasted ``patience`` readings.

    With a ``threshold``, the range is only the two losses on either side of the point where
    accordance rises past it for good. The zero rule has 0, and the three-quarters rule has
    -0.25 / (classes - 1).

    >>> search = LevelSearch()
    >>> for reading in [(1, 0.72, -0.9), (2, 0.16, -0.1), (3, 0.04, 0.2), (4, 0.01, 0.4)]:
    ...     search.update(*reading)
    >>> result = search.result()
    >>> result.low, result.level, result.high
    (0.04, 0.12, 0.36)
    """

    def __init__(self, patience: int = 2, *, threshold: float | None = None):
        self._threshold = None if threshold is None else _number(threshold, "threshold", -1, 1)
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
        guessing_loss: SupportsFloat | None = None,
    ) -> None:
        """Add a reading. ``loss`` is the raw training loss, best averaged since the last one.

        For cross-entropy, ``guessing_loss`` is the entropy of the labels. Without it, the highest
        ``loss`` is taken for the loss of guessing.
        """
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
                None if guessing_loss is None else _number(guessing_loss, "guessing_loss"),
            )
        )

    def result(self) -> LevelResult:
        """Return what the readings so far show. Later readings can overturn it."""
        history, threshold = tuple(self._history), self._threshold or 0.0
        turn = len(history)
        while turn > 0 and history[turn - 1].accordance > threshold:
            turn -= 1
        objection = self._objection(history[:turn], history[turn:])
        if self._threshold is None:
            return _from_rise(history, self._patience, None if objection else turn)
        if objection is not None:
            result = _from_validation_loss(history, objection)
            return dataclasses.replace(result, threshold=threshold)
        before, after = history[turn - 1], history[turn]
        low, high = sorted((before.loss, after.loss))
        turned = f"rose above {threshold:.3g}" if threshold else "turned positive"
        explanation = (
            f"Accordance {turned} between steps {before.step} and {after.step}, "
            f"and has stayed so for {len(history) - turn} readings."
        )
        result = LevelResult("accordance", _middle(low, high), low, high, explanation, history)
        return dataclasses.replace(result, threshold=threshold, has_turned=True)

    def _objection(self, earlier: Sequence[Reading], turned: Sequence[Reading]) -> str | None:
        threshold = self._threshold or 0.0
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
        history = list(map(dataclasses.asdict, self._history))
        return {**header("LevelSearch", 1), "threshold": self._threshold, "history": history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A search without a ``threshold`` of its own takes that of the state."""
        check_state(state, "LevelSearch", 1, ["history"])
        loaded = LevelSearch()
        for reading in state["history"]:
            loaded.update(**reading)
        self._history = loaded._history
        if self._threshold is None:  # a state without one is from when zero was the default
            self._threshold = state.get("threshold", 0.0)


def _middle(low: float, high: float) -> float:
    return math.sqrt(low * high) or high / 2


def _from_rise(history: tuple[Reading, ...], patience: int, turn: int | None) -> LevelResult:
    explanation, source, low, high = find_rise(history, patience, turn)
    if source is None:
        return LevelResult(None, None, None, None, explanation, history)
    level = _middle(low, high)
    return LevelResult(source, level, low, high, explanation, history, has_turned=turn is not None)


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


def level_by_rule(
    readings: Sequence[Reading], rule: str, patience: int, classes: int
) -> LevelResult:
    """Validation loss has no say in it."""
    search = LevelSearch(patience, threshold=rule_threshold(rule, classes))
    for reading in readings:
        search.update(**vars(dataclasses.replace(reading, validation_loss=None)))
    return search.result()


def level_by_any_rule(
    readings: Sequence[Reading],
    losses: Sequence[Losses],
    final_loss: float,
    rule: str,
    patience: int,
    classes: int,
) -> tuple[str, LevelResult]:
    """Try ``rule``, the three-quarters rule, the lowest validation loss, and the final loss.

    The rise needs no fallback: where it gives no level, any would be near the loss of guessing.
    """
    if rule == RISE:
        return rule, level_by_rule(readings, rule, patience, classes)
    remarks = ""
    for name in dict.fromkeys((rule, _FALLBACK_RULE)):
        if (result := level_by_rule(readings, name, patience, classes)).source is not None:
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
