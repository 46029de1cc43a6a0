"""From the course of accordance to a flood level."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeAlias

from torch import Tensor

from floodingx_ext._flooding import plots
from floodingx_ext._flooding.reading import Reading
from floodingx_ext._flooding.rules import (
    End,
    NotFound,
    Range,
    check_is_harmless,
    find_range,
    find_turn,
    range_in_words,
)
from floodingx_ext._utils import check_state, checked_count, header

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TURN, RISE = "turn", "rise"
RULES = (TURN, RISE, "zero", "three-quarters")
_SETTLED_SPAN = 4  # a wider range would leave the tuning runs few steps to flood

Threshold: TypeAlias = float | Literal["rise"] | None


def rule_threshold(rule: str, classes: int) -> Threshold:
    """Accordance starts near -1 / (classes - 1)."""
    thresholds: dict[str, Threshold] = {RISE: "rise", "three-quarters": -0.25 / (classes - 1)}
    return 0.0 if rule == "zero" else thresholds.get(rule)


@dataclasses.dataclass(frozen=True)
class LevelResult:
    """``source`` says what the level rests on, and is None where there is no level.

    ``low`` and ``high`` are the range for a sweep, which a run may have without a level.
    ``low_source`` and ``high_source`` say what set them.
    """

    source: str | None
    level: float | None
    low: float | None
    high: float | None
    explanation: str
    history: tuple[Reading, ...] = dataclasses.field(repr=False)
    low_source: End | None = None
    high_source: End | None = None
    threshold: float | None = dataclasses.field(default=None, repr=False)
    has_turned: bool = dataclasses.field(default=False, repr=False)  # so the range is complete

    @property
    def is_settled(self) -> bool:
        """Whether one run should flood now. Under the rise, it cannot wait for the range's end."""
        is_wide = _SETTLED_SPAN * (self.low or 0) <= (self.high or 0)
        return self.level is not None and (self.has_turned or is_wide)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the losses and accordance with matplotlib, and save the figure to ``path``."""
        return plots.draw_search(list(map(vars, self.history)), vars(self), path)

    def __str__(self) -> str:
        found = "No flood level"
        if self.level is not None:
            found = f"Flood level {self.level:.3g}, from {self.source}"
        span = "" if self.low is None else f" The range is {range_in_words(vars(self))}."
        return f"{found}. {self.explanation}{span}"


class LevelSearch:
    """Finds the flood level from readings of an unflooded run, several an epoch.

    The level is the training loss at which accordance turns positive, for ``patience`` readings.
    Without such a turn there is none. The range is wider, and is for a sweep.

    A ``threshold`` selects another rule. The zero rule has 0 and the three-quarters rule has
    -0.25 / (classes - 1), which accordance must pass by two standard errors. With ``"rise"``, the
    level is the middle of the range.

    >>> search = LevelSearch()
    >>> for reading in [(1, 0.72, -0.9), (2, 0.16, -0.1), (3, 0.04, 0.2), (4, 0.01, 0.4)]:
    ...     search.update(*reading)
    >>> result = search.result()
    >>> result.low, result.level, result.high
    (0.04, 0.08, 0.36)
    """

    def __init__(self, patience: int = 2, *, threshold: Threshold = None):
        if threshold is not None and threshold != "rise":
            threshold = _number(threshold, "threshold", -1, 1)
        self._threshold = threshold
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
        history, threshold = tuple(self._history), self._threshold
        line = 0 if threshold == "rise" else threshold
        turn = level = span = None
        try:
            turn = find_turn(history, self._patience, line)
            before, after = history[turn - 1 : turn + 1]
            turned = f"rose above {line:.3g}" if line else "turned positive"
            explanation = f"Accordance {turned} between steps {before.step} and {after.step}."
            if threshold is None:
                check_is_harmless(_middle(before.loss, after.loss), history)
            level = _middle(before.loss, after.loss)
        except NotFound as cause:
            explanation = str(cause)
        if threshold is None or threshold == "rise":
            try:
                span = find_range(history, self._patience, turn)
            except NotFound as cause:
                level, explanation = None, f"{explanation} {cause}"
        elif level is not None:
            low, high = sorted((before.loss, after.loss))
            span = Range(low, high, "accordance", "accordance")
        source = "accordance"
        if threshold == "rise" and span:
            level = _middle(span.low, span.high)
            source = source if source in span else "training loss"
            explanation += " The level is the middle of the range."
        return LevelResult(
            source=None if level is None else source,
            level=level,
            explanation=explanation,
            history=history,
            threshold=line,
            has_turned=turn is not None and span is not None,
            **span._asdict() if span else dict.fromkeys(Range._fields),
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the readings, in types that JSON can hold."""
        history = list(map(dataclasses.asdict, self._history))
        return {**header("LevelSearch", 1), "rule": self._threshold, "history": history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume. A search without a ``threshold`` of its own takes that of the state."""
        check_state(state, "LevelSearch", 1, ["history"])
        loaded = LevelSearch()
        for reading in state["history"]:
            loaded.update(**reading)
        self._history = loaded._history
        if self._threshold is None:  # the default was first the zero rule, and then the rise
            earlier = state.get("threshold", 0.0)
            self._threshold = state.get("rule", RISE if earlier is None else earlier)


def _middle(one: float, other: float) -> float:
    return math.sqrt(one * other) or max(one, other) / 2


def _number(value: SupportsFloat, argument: str, low: float = 0, high: float = math.inf) -> float:
    if not hasattr(value, "__float__") or (isinstance(value, Tensor) and value.numel() != 1):
        raise TypeError(f"{argument} must be one number, not a {type(value).__name__}.")
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not (math.isfinite(number) and low <= number <= high):
        raise ValueError(f"{argument} must be finite and in [{low}, {high}], not {number}.")
    return number
