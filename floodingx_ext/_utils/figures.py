"""Figures need matplotlib, which is imported late."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Target = str | os.PathLike[str] | None


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")  # pyplot would want a display


def saved_figure(figure: "Figure", path: Target) -> "Figure":
    if path is not None:
        figure.savefig(path, dpi=130)
    return figure
