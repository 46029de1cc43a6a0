"""When flooding reverses a step."""

import math

from torch import Tensor


def is_below(loss: Tensor, level: float | Tensor | None) -> Tensor:
    """The sign rule: a step is reversed below the level, and neither at it nor without one."""
    return loss < (-math.inf if level is None else level)
