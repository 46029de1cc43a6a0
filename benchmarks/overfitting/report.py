"""The study's tables and plot."""

import dataclasses
import itertools
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.overfitting.plan import CASES, GRID_CASE, LEVELS
from benchmarks.overfitting.replay import Curve, search_result, start_of_flooding
from benchmarks.timing import markdown_table
from floodingx_ext._flooding import RULES, TURN, draw_accordance, draw_losses
from floodingx_ext.data._named import DATASETS

_SCORES = {"validation_loss": min, "accuracy": max, "perturbed_accuracy": max}


def _curves(results: Path) -> list[Curve]:
    cases = sorted(CASES, key=lambda case: (case.model, not case.is_for_tuning))
    return [Curve.load(results, case, seed) for case in cases for seed in case.seeds]


def _title(curve: Curve) -> str:
    return f"{curve.case.model}, {DATASETS[curve.case.dataset].title}, {curve.case.rows:,}"


def _turns(curves: Sequence[Curve]) -> str:
    def span(curve: Curve) -> str:
        result = search_result(curve, TURN)
        if result.low is None:
            return "none"
        low, high = ("†" * (end != "accordance") for end in (result.low_source, result.high_source))
        return f"{result.low:.2f}{low} to {result.high:.2f}{high}"

    rows = []
    for title, group in itertools.groupby(curves, _title):
        seeds = list(group)
        mark = " (tuning)" if seeds[0].case.is_for_tuning else ""
        best = " / ".join(f"{curve.validation_turn().loss:.2f}" for curve in seeds)
        rows.append([title + mark, " / ".join(map(span, seeds)), best])
    return markdown_table(["model, data, rows", "range", "lowest validation loss at"], rows)


def _rules(curves: Sequence[Curve]) -> str:
    rows = []
    for is_for_tuning, rule in itertools.product((True, False), RULES):
        part = [curve for curve in curves if curve.case.is_for_tuning == is_for_tuning]
        found = [(c, result) for c in part if (result := search_result(c, rule)).level]
        distances = [abs(math.log((r.level or 0) / c.validation_turn().loss)) for c, r in found]
        rows.append(
            [
                f"{len(part)} {'for tuning' if is_for_tuning else 'held out'}",
                rule,
                len(found),
                sum(start_of_flooding(curve, rule) is not None for curve in part),
                f"{math.exp(statistics.fmean(distances)):.1f}",
            ]
        )
    header = ["runs", "rule", "get a level", "are flooded in one run", "level is off by"]
    return markdown_table(header, rows)


def _settings(curves: Sequence[Curve]) -> str:
    rows, tuning = [], [curve for curve in curves if curve.case.is_for_tuning]
    for stride, batches, patience in [(1, 8, 2), (1, 8, 3), (1, 4, 2), (2, 8, 2), (4, 8, 2)]:
        starts = [
            100 * result.history[-1].step / curve.columns["step"][-1]
            for curve in tuning
            if (result := start_of_flooding(curve, TURN, stride, batches, patience))
        ]
        readings = f"{16 // stride} or {40 // stride}"
        rows.append([readings, batches, patience, len(starts), f"{statistics.fmean(starts):.0f}%"])
    header = ["readings a run", "batches", "patience", "runs flooded", "after this share of steps"]
    return markdown_table(header, rows)


def _by_seed(results: Path, name: str) -> list[dict[str, Any]]:
    return [
        json.loads((results / f"{name}-seed{seed}.json").read_text()) for seed in GRID_CASE.seeds
    ]


def _grid(results: Path) -> str:
    rows = []
    for level in (0, *LEVELS):
        seeds, row = _by_seed(results, f"grid-{level}"), [str(level or "none")]
        for score in _SCORES:
            values = [seed[score] * (1 if score == "validation_loss" else 100) for seed in seeds]
            digits = 2 if score == "validation_loss" else 1
            row.append(
                f"{statistics.fmean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"
            )
        rows.append(row)
    header = ["level", "validation loss", "accuracy %", "perturbed accuracy %"]
    return markdown_table(header, rows)


def tables(results: Path) -> str:
    curves = _curves(results)
    return "\n".join([_turns(curves), _rules(curves), _grid(results), _settings(curves)])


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
            draw_accordance(accordance, readings, None)
            for axes in (losses, accordance):
                axes.axvline(curve.validation_turn().step, color="C1", linewidth=0.7)
        losses.set_title(f"{_title(seeds[0])} rows", fontsize=10)
        accordance.set_xlabel("step")
    handles = [
        *losses.lines[:3],
        accordance.lines[0],
        accordance.collections[0],
    ]
    labels = ["training loss", "validation loss", "its minimum", "accordance", "±2 standard errors"]
    figure.legend(handles, labels, loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=90)
