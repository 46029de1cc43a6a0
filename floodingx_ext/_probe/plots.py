"""The figure of a probe."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from floodingx_ext._utils import Target, new_figure, saved_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INCHES_PER_NAME = 0.2


def draw_probe(
    accordance: float,
    pairs: Mapping[Any, Mapping[Any, float]] | None,
    groups: Mapping[str, float] | None,
    class_names: Mapping[Any, str] | Sequence[str] | None,
    path: Target,
) -> "Figure":
    sizes = [min(2.5 + _INCHES_PER_NAME * len(part), 40) for part in (pairs, groups) if part]
    figure = new_figure(max(sizes[0] + 1.5 if pairs else 0, 7.5), sum(sizes))
    panels = iter(figure.subplots(len(sizes), squeeze=False, height_ratios=sizes)[:, 0])
    if pairs:
        names = [str(label if class_names is None else class_names[label]) for label in pairs]
        _draw_pairs(next(panels), names, [list(row.values()) for row in pairs.values()])
    if groups:
        axes = next(panels)
        axes.barh(range(len(groups)), list(groups.values()), color="C4")
        axes.set_yticks(range(len(groups)), list(groups), parse_math=False)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.axvline(accordance, color="black", linestyle=":", label=f"all: {accordance:.3g}")
        axes.set(title="Accordance by group of parameters", ylim=(len(groups) - 0.5, -0.5))
        axes.legend()
    return saved_figure(figure, path)


def _draw_pairs(axes: "Axes", names: list[str], values: list[list[float]]) -> None:
    # A class agrees with itself far more than with others, and must not set the scale.
    others = [
        abs(v) for i, row in enumerate(values) for j, v in enumerate(row) if i != j and v == v
    ]
    reach = max(others, default=0) or 1
    image = axes.imshow(values, cmap="RdBu", vmin=-reach, vmax=reach)
    names = [name[:40] for name in names]
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_title("Accordance by pair of classes")
    axes.figure.colorbar(image, extend="max")
