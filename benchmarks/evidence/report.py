"""The tables and the plot of docs/results.md."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.evidence.cases import SEEDS
from benchmarks.timing import markdown_table
from floodingx_ext import LevelSearch
from floodingx_ext._training import RULES, rule_threshold

RESULTS = Path(__file__).parents[1] / "results" / "evidence"

Record = Mapping[str, Any]

_STAGES = {
    "worst": "worst case",
    "clean": "clean",
    "wordnet-swap": "WordNet-Swap",
    "char-edit": "Char-Edit",
    "usual": "both attacks",
    "margin": "both, also by margin",
}
_PLOTTED = ("char-edit", "wordnet-swap", "worst")


def _load(results: Path, name: str) -> Record:
    record: Record = json.loads((results / f"{name}.json").read_text())
    return record


def _gain(gain: Record) -> str:
    text = "{value:+.1f} ({low:+.1f} to {high:+.1f})".format(**gain)
    return text.replace("-", "\N{MINUS SIGN}")


def _accuracy(seeds: Sequence[Record], stage: str) -> str:
    return f"{statistics.fmean(seed['accuracy'][stage] for seed in seeds):.1f}"


def _methods(verdict: Record) -> str:
    rows = []
    for stage, title in _STAGES.items():
        row = [title, _accuracy(verdict["figures"]["Plain training"], stage)]
        for found in verdict["comparisons"]:
            row += [_accuracy(verdict["figures"][found["name"]], stage)]
            row += [_gain(found["gains"][stage])]
        rows.append(row)
    header = ["accuracy, %", "plain", "Flooding-X", "its gain", "label smoothing", "its gain"]
    return markdown_table(header, rows)


def _models(verdict: Record) -> str:
    """Give a row to each model of a comparison on one seed."""
    stages, gained = ("clean", "usual", "margin", "worst"), ("usual", "worst")
    gains = {found["name"]: found["gains"] for found in verdict["comparisons"]}
    rows = [
        [
            name,
            f"{_level(seeds):.2g}" if _level(seeds) else "",
            "{reversed_steps:,} of {steps:,}".format(**verdict["training"][name]),
            *(_accuracy(seeds, stage) for stage in stages),
            *(_gain(gains[name][stage]) if name in gains else "" for stage in gained),
        ]
        for name, seeds in sorted(verdict["figures"].items(), key=lambda item: _level(item[1]))
    ]
    header = ["run", "level", "steps reversed", *(_STAGES[stage] for stage in stages)]
    return markdown_table([*header, *(f"gain, {_STAGES[stage]}" for stage in gained)], rows)


def _level(seeds: Sequence[Record]) -> float:
    return seeds[0]["flood_level"] or 0


def _ranges(readings: Sequence[Record]) -> dict[str, tuple[float, float] | None]:
    """Replay a search under each rule. The last entry is the fallback on validation loss."""

    def replayed(threshold: float, **replaced: float | None) -> tuple[float, float] | None:
        search = LevelSearch(threshold=threshold)
        for reading in readings:
            search.update(**{**reading, **replaced})
        found = search.result()
        return None if found.low is None or found.high is None else (found.low, found.high)

    by_rule = {rule: replayed(rule_threshold(rule, 2), validation_loss=None) for rule in RULES}
    return by_rule | {"validation-loss": replayed(0, accordance=-1)}


def _searches(verdicts: Mapping[str, Record]) -> str:
    rows = [
        [
            f"{seed}, {precision}",
            f"{readings[-1]['accordance']:.2f}".replace("-", "\N{MINUS SIGN}"),
            *(
                "{:.3f} to {:.3f}".format(*ends) if ends else "none"
                for ends in _ranges(readings).values()
            ),
            f"{figures['flood_level']:.3f}",
        ]
        for precision, verdict in verdicts.items()
        for seed, readings, figures in zip(
            SEEDS[precision],
            verdict["searches"],
            verdict["figures"]["Two-run Flooding-X"],
            strict=True,
        )
    ]
    return markdown_table(["seed", "last accordance", *RULES, "validation-loss", "level"], rows)


def tables(results: Path) -> str:
    methods = {"fp32": _load(results, "methods-fp32"), "bf16": _load(results, "methods")}
    on_one_seed = [_models(_load(results, name)) for name in ("levels", "lengths", "pair")]
    return "\n".join([*map(_methods, methods.values()), _searches(methods), *on_one_seed])


def draw(results: Path, path: Path) -> None:
    """Draw accuracy against the level, over the ranges that the rules gave on the same seed."""
    plain, *flooded = sorted(_load(results, "levels")["figures"].values(), key=_level)
    ranges = _ranges(_load(results, "methods")["searches"][0])
    levels = list(map(_level, flooded))
    figure = Figure(figsize=(8.5, 5.5), layout="constrained")
    clean, attacked = figure.subplots(2, sharex=True, height_ratios=(1, 2))
    for number, stage in enumerate(("clean", *_PLOTTED)):
        axes, color = clean if stage == "clean" else attacked, f"C{number}"
        accuracies = [seeds[0]["accuracy"][stage] for seeds in flooded]
        axes.plot(levels, accuracies, "o-", color=color, label=_STAGES[stage])
        axes.axhline(plain[0]["accuracy"][stage], color=color, linestyle=":")
    attacked.plot([], [], ":", color="black", label="plain training")
    for number, (rule, ends) in enumerate(ranges.items(), 3):
        if ends is None:
            attacked.plot([], [], " ", label=f"{rule}: no range")
            continue
        clean.axvspan(*ends, color=f"C{number}", alpha=0.2)
        attacked.axvspan(*ends, color=f"C{number}", alpha=0.2, label=f"{rule}: range")
    clean.set(ylabel="clean accuracy, %", ylim=(80, 90))
    attacked.set(xlabel="flood level", ylabel="accuracy under attack, %", xscale="log")
    attacked.set_ylim(bottom=0)
    attacked.set_xticks(levels, [f"{level:.2g}" for level in levels])
    attacked.minorticks_off()
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)
