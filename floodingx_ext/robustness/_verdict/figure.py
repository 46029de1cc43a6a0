"""The paper's figure: accuracy against the flood level, with each seed's range."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from floodingx_ext._flooding import draw_accordance, draw_losses, range_in_words
from floodingx_ext._utils import new_figure
from floodingx_ext.robustness._judging.attacked import CLEAN, EVERY_EDIT, STAGE_TITLES
from floodingx_ext.robustness._verdict.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RANGE: dict[str, Any] = {"color": "C2", "linewidth": 0}
_RANGE_OPACITY = 0.25  # where all seeds' ranges overlap


def draw_sweep(sweep: Sweep, rivals: Mapping[str, Mapping[str, float]]) -> "Figure":
    """``rivals`` holds the accuracy by stage of each model that has no level, plain one first."""
    figure = new_figure(11, 6)
    (exact, losses), (clean, accordance) = figure.subplots(2, 2, sharex="col")
    for axes, stage in ((exact, EVERY_EDIT), (clean, CLEAN)):
        _draw_levels(axes, sweep, stage)
        for index, (name, accuracy) in enumerate(rivals.items()):
            color = f"C{index + 4}" if index else "black"
            axes.axhline(accuracy[stage], color=color, linestyle="--", linewidth=1, label=name)
    exact.set_title("Accuracy by flood level, with 95% intervals")
    clean.set_xlabel("Flood level")
    for number, search in enumerate(sweep.searches):
        draw_losses(losses, search["readings"])
        draw_accordance(accordance, search["readings"], search["threshold"])
        if number == 0:  # the other seeds have the same colours
            losses.legend(fontsize="small")
            accordance.legend(fontsize="small")
    for low, high in sweep.ranges:
        losses.axhspan(low, high, alpha=_RANGE_OPACITY / len(sweep.ranges), **_RANGE)
    losses.set(title="The plain run of each seed", ylabel="Loss")
    accordance.set(xlabel="Step", ylabel="Accordance")
    figure.legend(*exact.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _draw_levels(axes: "Axes", sweep: Sweep, stage: str) -> None:
    flooded = sweep.levels[1:]
    levels = [own["level"] for own in flooded]
    values = [own[stage]["value"] for own in flooded]
    reaches = [
        [abs(own[stage][end] - own[stage]["value"]) for own in flooded] for end in ("low", "high")
    ]
    for own in (search for search in sweep.searches if search["low"] is not None):
        label, alpha = f"Range: {range_in_words(own)}", _RANGE_OPACITY / len(sweep.ranges)
        axes.axvspan(own["low"], own["high"], alpha=alpha, label=label, **_RANGE)
    axes.errorbar(levels, values, reaches, marker="o", capsize=3, color="C0", label="Flooding")
    best = values[levels.index(sweep.best)]
    axes.plot(sweep.best, best, "*", markersize=15, color="C3", zorder=3, label="Chosen level")
    axes.set(xscale="log", ylabel=f"{STAGE_TITLES[stage]}, %")
    axes.set_xticks(levels, list(map(str, levels)))
    axes.minorticks_off()
