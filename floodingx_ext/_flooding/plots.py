"""The figure of a level search."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from floodingx_ext._flooding.rules import range_in_words
from floodingx_ext._utils import Target, new_figure, saved_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Record = Mapping[str, Any]


def draw_search(readings: Sequence[Record], search: Record, path: Target) -> "Figure":
    figure = new_figure(7.5, 6)
    losses, accordance = figure.subplots(2, sharex=True)
    draw_losses(losses, readings)
    draw_accordance(accordance, readings, search["threshold"])
    losses.set_title("No flood level")
    if (level := search["level"]) is not None:
        losses.set_title(f"Flood level {level:.3g}, from {search['source']}")
        losses.axhline(level, color="C2", linewidth=1)
    if search["low"] is not None:
        label = range_in_words(search)
        losses.axhspan(search["low"], search["high"], color="C2", alpha=0.2, label=label)
    losses.set(ylabel="loss")
    accordance.set(xlabel="step", ylabel="accordance")
    losses.legend()
    accordance.legend()
    return saved_figure(figure, path)


def _column(readings: Sequence[Record], name: str) -> list[float]:
    return [math.nan if reading[name] is None else reading[name] for reading in readings]


def draw_losses(axes: "Axes", readings: Sequence[Record]) -> None:
    steps = _column(readings, "step")
    axes.plot(steps, _column(readings, "loss"), ".-", color="C0", label="training loss")
    if any(reading["validation_loss"] is not None for reading in readings):
        validation = _column(readings, "validation_loss")
        axes.plot(steps, validation, ".-", color="C1", label="validation loss")
    if all(reading["loss"] > 0 for reading in readings):
        from matplotlib.ticker import LogLocator

        axes.set_yscale("log")  # a level is a small share of the first loss
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=99))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.minorticks_off()


def draw_accordance(axes: "Axes", readings: Sequence[Record], threshold: float | None) -> None:
    steps, values = _column(readings, "step"), _column(readings, "accordance")
    errors = _column(readings, "standard_error")
    low, high = ([v + k * e for v, e in zip(values, errors, strict=True)] for k in (-2, 2))
    axes.plot(steps, values, ".-", color="C4", label="accordance")
    axes.fill_between(steps, low, high, color="C4", alpha=0.2, label="±2 standard errors")
    axes.axhline(0, color="black", linewidth=0.8)
    if threshold:
        axes.axhline(threshold, color="black", linewidth=0.8, linestyle=":", label="threshold")
