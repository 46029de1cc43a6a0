"""One point on the curve of accordance."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Reading:
    """Accordance at one step, with the mean training loss since the reading before it.

    ``guessing_loss`` is the loss of a model that knows only how common each class is.
    """

    step: int
    loss: float
    accordance: float
    standard_error: float | None = None
    validation_loss: float | None = None
    guessing_loss: float | None = None
