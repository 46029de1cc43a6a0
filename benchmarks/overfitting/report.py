"""The study's tables and plot."""

import dataclasses
import itertools
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.overfitting.plan import CASES, GRID_CASE, LEVELS
from benchmarks.overfitting.replay import Curve, crossing, level_in_one_run, search_result
from benchmarks.timing import markdown_table
from floodingx_ext._training import RULES
from floodingx_ext._training.level_search import Reading
from floodingx_ext._training.plots import draw_accordance, draw_losses
from floodingx_ext.data._named import DATASETS

_SCORES = {"validation_loss": min, "accuracy": max, "perturbed_accuracy": max}


def _curves(results: Path) -> list[Curve]:
    cases = sorted(CASES, key=lambda case: (case.model, not case.is_for_tuning))
    return [Curve.load(results, case, seed) for case in cases for seed in case.seeds]


def _title(curve: Curve) -> str:
    return f"{curve.case.model}, {DATASETS[curve.case.dataset].title}, {curve.case.rows:,}"


def _factor(ratios: Iterable[float]) -> str:
    """Return the geometric mean of how far the ratios are from 1, either way."""
    distances = [abs(math.log(ratio)) for ratio in ratios]
    return f"{math.exp(statistics.fmean(distances)):.1f}" if distances else "-"


def _turns(curves: Sequence[Curve]) -> str:
    def point(curve: Curve, reading: Reading | None, loss: float | None) -> str:
        epoch = reading and reading.step * curve.case.batch_size / curve.case.rows
        return "never" if epoch is None else f"{epoch:.1f}: {loss:.2f}"

    rows = []
    for title, group in itertools.groupby(curves, _title):
        seeds = list(group)
        turns = [point(c, c.validation_turn(), c.validation_turn().loss) for c in seeds]
        rules = [
            [point(c, crossing(c, r), search_result(c, r).level) for c in seeds] for r in RULES
        ]
        mark = " (tuning)" if seeds[0].case.is_for_tuning else ""
        rows.append([title + mark, *(" / ".join(cells) for cells in [turns, *rules])])
    return markdown_table(["model, data, rows", "validation loss lowest", *RULES], rows)


def _rules(curves: Sequence[Curve]) -> str:
    rows = []
    for is_for_tuning, rule in itertools.product((True, False), RULES):
        part = [curve for curve in curves if curve.case.is_for_tuning == is_for_tuning]
        turned = [(curve, at) for curve in part if (at := crossing(curve, rule))]
        ratios = [(search_result(c, rule).level or 0) / c.validation_turn().loss for c, _ in turned]
        rows.append(
            [
                "tuning" if is_for_tuning else "held out",
                rule,
                f"{len(turned)} of {len(part)}",
                sum(at.step > curve.validation_turn().step for curve, at in turned),
                _factor(ratios),
            ]
        )
    header = ["runs", "rule", "turns", "after validation loss", "level is off its loss by"]
    return markdown_table(header, rows)


def _settings(curves: Sequence[Curve]) -> str:
    rows = []
    for stride, batches, patience in [
        (1, 8, 2),
        (1, 8, 3),
        (1, 4, 2),
        (2, 8, 2),
        (2, 8, 3),
        (4, 8, 2),
        (4, 8, 3),
    ]:
        found, false, ratios = 0, 0, []
        for curve, rule in itertools.product(curves, RULES):
            if not curve.case.is_for_tuning:
                continue
            if (level := level_in_one_run(curve, rule, stride, batches, patience)) is None:
                continue
            whole = search_result(curve, rule)
            if whole.source == "accordance" and whole.level:
                found += 1
                ratios.append(level / whole.level)
            else:
                false += 1
        rows.append(
            [f"{16 // stride} or {40 // stride}", batches, patience, found, false, _factor(ratios)]
        )
    header = [
        "readings a run",
        "batches",
        "patience",
        "turns found",
        "false turns",
        "level is off by",
    ]
    return markdown_table(header, rows)


def _by_seed(results: Path, name: str) -> list[dict[str, Any]]:
    return [
        json.loads((results / f"{name}-seed{seed}.json").read_text()) for seed in GRID_CASE.seeds
    ]


def _grid(results: Path) -> str:
    names = {
        f"grid-{level}": f"level {level}" if level else "no flooding" for level in (0, *LEVELS)
    }
    for rule, mode in itertools.product(RULES, ("one-run", "two-runs")):
        names[f"{mode}-{rule}"] = f"{mode.replace('-', ' ')}, {rule}"
    rows = []
    for name, title in names.items():
        seeds = _by_seed(results, name)
        levels = " / ".join("none" if s["level"] is None else f"{s['level']:.2f}" for s in seeds)
        row = [title, "" if name.startswith("grid") else levels]
        for score in _SCORES:
            values = [seed[score] * (1 if score == "validation_loss" else 100) for seed in seeds]
            digits = 2 if score == "validation_loss" else 1
            row.append(
                f"{statistics.fmean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"
            )
        rows.append(row)
    header = ["run", "levels found", "validation loss", "accuracy %", "perturbed accuracy %"]
    return markdown_table(header, rows)


def _ranges(results: Path) -> str:
    grid = {level: _by_seed(results, f"grid-{level}") for level in (0, *LEVELS)}
    rows = []
    for index, seed in enumerate(GRID_CASE.seeds):
        searches = [search_result(Curve.load(results, GRID_CASE, seed), rule) for rule in RULES]
        best = [
            pick((grid[b][index][score], b) for b in grid)[1] for score, pick in _SCORES.items()
        ]
        rows.append([seed, *(f"{s.low:.3f} to {s.high:.3f}" for s in searches), *best])
    header = ["seed", *(f"range, {rule}" for rule in RULES)]
    return markdown_table([*header, "best by loss", "by accuracy", "by perturbed accuracy"], rows)


def tables(results: Path) -> str:
    curves = _curves(results)
    return "\n".join(
        [_turns(curves), _rules(curves), _grid(results), _ranges(results), _settings(curves)]
    )


def draw(results: Path, path: Path) -> None:
    """Draw each case: losses above, accordance below, all seeds on top of each other."""
    cases = [list(seeds) for _, seeds in itertools.groupby(_curves(results), _title)]
    figure = Figure(figsize=(15, 9), layout="constrained")
    for panel, seeds in zip(
        figure.subfigures(2, math.ceil(len(cases) / 2), squeeze=False).flat, cases, strict=False
    ):
        losses, accordance = panel.subplots(2, sharex=True)
        for curve in seeds:
            readings = list(map(dataclasses.asdict, curve.readings()))
            draw_losses(losses, readings)
            draw_accordance(accordance, readings, curve.threshold("three-quarters"))
            for axes in (losses, accordance):
                axes.axvline(curve.validation_turn().step, color="C1", linewidth=0.7)
        losses.set_title(f"{_title(seeds[0])} rows", fontsize=10)
        accordance.set_xlabel("step")
    handles = [
        *losses.lines[:3],
        accordance.lines[0],
        accordance.collections[0],
        accordance.lines[2],
    ]
    labels = ["training loss", "validation loss", "its minimum", "accordance", "±2 standard errors"]
    figure.legend(
        handles, [*labels, "three-quarters threshold"], loc="outside lower center", ncols=6
    )
    figure.savefig(path, dpi=90)
