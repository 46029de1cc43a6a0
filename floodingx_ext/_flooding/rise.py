"""The range of training losses over which accordance makes its rise.

The constants were fixed on the curves that benchmarks/overfitting marks for tuning.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from floodingx_ext._flooding.reading import Reading

_CLEAR_OF_THE_FLOOR = 0.15  # of the way from the floor to zero
# Shares of the loss of guessing. Flooding above the first would keep a model from learning.
_LEARNED, _FITTED = 0.5, 0.1


class Rise(NamedTuple):
    explanation: str
    source: Literal["accordance", "training loss"] | None = None
    low: float = math.nan
    high: float = math.nan


def find_rise(history: Sequence[Reading], patience: int, turn: int | None) -> Rise:
    """``turn`` is the index of the reading from which accordance has stayed positive."""
    if len(history) <= patience:
        return Rise(f"A rise takes {patience + 1} readings to show, but there are {len(history)}.")
    losses, last = [reading.loss for reading in history], history[-1]
    guessing = max(reading.guessing_loss or 0 for reading in history) or max(losses)
    ceiling = _LEARNED * guessing
    if last.loss >= ceiling:
        return Rise(
            f"The run has not learned enough: its training loss is {last.loss:.3g}, and must "
            f"fall below half of {guessing:.3g}, the loss of guessing or of the run's start."
        )
    floor = min(history, key=lambda reading: reading.accordance)
    start = len(history)
    while _is_clear(history[start - 1], floor):
        start -= 1
    if turn is None and len(history) - start < patience:
        cause = f"Accordance has not clearly left its floor of {floor.accordance:+.3g}"
        if last.loss > _FITTED * guessing:
            return Rise(f"{cause}, and the training loss is still {last.loss:.3g}.")
        explanation = f"{cause}, so the range spans all losses at which the run had learned."
        return Rise(explanation, "training loss", min(losses), ceiling)
    if turn is None:
        end, ending = len(history) - 1, f"had reached {last.accordance:+.3g} by step {last.step}"
    else:
        learned = next(index for index, loss in enumerate(losses) if loss < ceiling)
        start, end = min(start, turn), max(turn, learned)
        ending = f"turned positive by step {history[turn].step}"
    before = history[start - 1]
    explanation = f"Accordance left its floor after step {before.step}, and {ending}."
    if before.loss > ceiling:
        explanation += " The range stops at half of the loss of guessing."
    return Rise(explanation, "accordance", min(losses[: end + 1]), min(before.loss, ceiling))


def _is_clear(reading: Reading, floor: Reading) -> bool:
    noise = math.hypot(reading.standard_error or 0, floor.standard_error or 0)
    margin = max(_CLEAR_OF_THE_FLOOR * abs(floor.accordance), 2 * noise)
    return reading.accordance > floor.accordance + margin
