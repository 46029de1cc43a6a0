"""What a curve of accordance shows: its turn, and the range of losses over which it rises."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from floodingx_ext._flooding.reading import Reading

End = Literal["accordance", "lowest loss", "loss of guessing"]
_SET_BY: dict[Any, str] = {
    "accordance": " (set by accordance)",
    "lowest loss": " (the lowest loss)",
    "loss of guessing": " (half the loss of guessing)",
}

_CLEAR_OF_THE_FLOOR = 0.15  # of the way from the floor to zero
# Shares of the loss of guessing. Flooding above the first would keep a model from learning.
_LEARNED, _FITTED = 0.5, 0.1
# Flooding costs accuracy above the first, and with many classes above the second times the depth of
# the floor, which is then near zero. See benchmarks/auto_level.py.
_HIGHEST_LEVEL, _LEVEL_PER_DEPTH = 0.1, 0.2


class NotFound(Exception):
    """Its message says why."""


class Range(NamedTuple):
    low: float
    high: float
    low_source: End
    high_source: End


def find_turn(history: Sequence[Reading], patience: int, threshold: float | None) -> int:
    """Return the index of the first reading after the turn.

    A ``threshold`` must be passed by two standard errors. Without one, accordance only has to reach
    zero, since that of BERT-base stays just above it, where noise may take it below again.
    """
    line = threshold or 0
    above, below = (f"above {line:.3g}", f"below {line:.3g}") if line else ("positive", "negative")
    is_above = [reading.accordance > line for reading in history]
    if not any(is_above):
        last = f", and was last {history[-1].accordance:+.3g}" if history else ""
        raise NotFound(f"Accordance never turned {above}{last}.")
    errors = 2 if threshold is None else 0
    is_below = [r.accordance + errors * (r.standard_error or 0) < line for r in history]
    if not any(is_below):
        raise NotFound(f"Accordance was never {below}, so it has no turn to {above}.")
    starts = range(len(history) - is_below[::-1].index(True), len(history))
    turn = next((start for start in starts if all(is_above[start : start + patience])), None)
    if turn is None:
        raise NotFound(f"Accordance was {above} for a while, but did not stay so.")
    if len(turned := history[turn:]) < patience:
        raise NotFound(
            f"Accordance has been {above} for only {len(turned)} of the {patience} readings that a "
            "turn must last."
        )
    noise = math.hypot(*(reading.standard_error or 0 for reading in turned))
    if threshold is not None and sum(r.accordance - line for r in turned) <= 2 * noise:
        raise NotFound(f"Accordance is {above}, but within two standard errors of {line:.3g}.")
    return turn


def check_is_harmless(level: float, history: Sequence[Reading]) -> None:
    depth = -min(reading.accordance for reading in history)
    most = min(_LEARNED * _guessing_loss(history), _HIGHEST_LEVEL, _LEVEL_PER_DEPTH * depth)
    if level > most:
        raise NotFound(
            f"Accordance turned at a training loss of {level:.3g}, but a level above {most:.3g} "
            "can cost accuracy."
        )


def find_range(history: Sequence[Reading], patience: int, turn: int | None) -> Range:
    if len(history) <= patience:
        raise NotFound(f"A rise takes {patience + 1} readings, but there are {len(history)}.")
    losses, guessing = [reading.loss for reading in history], _guessing_loss(history)
    if losses[-1] >= (ceiling := _LEARNED * guessing):
        raise NotFound(
            f"The run has not learned enough: its training loss is {losses[-1]:.3g}, and must "
            f"fall below half of {guessing:.3g}, the loss of guessing or of the run's start."
        )
    floor = min(history, key=lambda reading: reading.accordance)
    start = len(history)
    while _is_clear(history[start - 1], floor):
        start -= 1
    low = min(losses)
    low_source: End = "lowest loss"
    if turn is not None:
        learned = next(index for index, loss in enumerate(losses) if loss < ceiling)
        start, low = min(start, turn), min(losses[: max(turn, learned) + 1])
        low_source = "accordance" if learned <= turn else low_source
    elif len(history) - start < patience:
        if losses[-1] > _FITTED * guessing:
            raise NotFound(
                f"Accordance has not clearly left its floor of {floor.accordance:+.3g}, and the "
                f"training loss is still {losses[-1]:.3g}."
            )
        start = 0
    if start and losses[start - 1] < ceiling:
        return Range(low, losses[start - 1], low_source, "accordance")
    return Range(low, ceiling, low_source, "loss of guessing")


def _guessing_loss(history: Sequence[Reading]) -> float:
    return max(r.guessing_loss or 0 for r in history) or max(r.loss for r in history)


def _is_clear(reading: Reading, floor: Reading) -> bool:
    noise = math.hypot(reading.standard_error or 0, floor.standard_error or 0)
    margin = max(_CLEAR_OF_THE_FLOOR * abs(floor.accordance), 2 * noise)
    return reading.accordance > floor.accordance + margin


def range_in_words(search: Mapping[str, Any]) -> str:
    """``search`` has the fields of a ``Range``. An earlier release stored no sources."""
    return " to ".join(
        f"{search[end]:.3g}{_SET_BY.get(search.get(f'{end}_source'), '')}"
        for end in ("low", "high")
    )
