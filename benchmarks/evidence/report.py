"""The tables and the picture of docs/results.md."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from scipy import stats

from benchmarks.evidence.cases import CANDIDATES, LEVELS, SEARCH_OF, SEARCHES, SEEDS, SHARE
from benchmarks.timing import markdown_table
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._metrics import formatted, paired_difference

RESULTS = Path(__file__).parents[1] / "results" / "evidence"

Record = Mapping[str, Any]
Runs = Sequence[Record]  # of one recipe, seed by seed

_TITLES = {
    "plain": "plain training",
    "consistency": "consistency training",
    "edits": "random edits",
    "edits-flooding-x": "random edits with Flooding-X",
    "flooding-x": "Flooding-X",
    "label-smoothing": "label smoothing",
    "freelb": "FreeLB, one seed",
}
_KINDS = {"typos": "typos", "synonyms": "synonyms", f"edits-{SHARE}": "both"}


def _load(results: Path, name: str) -> Record:
    record: Record = json.loads((results / f"{name}.json").read_text())
    return record


def _runs(results: Path, name: str) -> Runs:
    return [_load(results, path.stem) for path in sorted(results.glob(f"{name}-seed*.json"))]


def _signed(estimate: Mapping[str, float]) -> str:
    return formatted(estimate, True).replace("-0.0", "+0.0").replace("-", "\N{MINUS SIGN}")


def _accuracy(runs: Runs, stage: str) -> str:
    return f"{100 * statistics.fmean(int(ok) for run in runs for ok in run['right'][stage]):.1f}"


def _gain(runs: Runs, baseline: Runs, stage: str) -> dict[str, float]:
    pairs = [(a["right"][stage], b["right"][stage]) for a, b in zip(runs, baseline, strict=False)]
    return paired_difference([[int(a) - int(b) for a, b in zip(*p, strict=True)] for p in pairs])


def _figures(runs: Runs, baseline: Runs, stages: Sequence[str] = ("exact", "clean")) -> list[str]:
    """Return each stage's accuracy, and its gain."""
    gains = ["" if runs == baseline else _signed(_gain(runs, baseline, s)) for s in stages]
    return [t for s, gain in zip(stages, gains, strict=True) for t in (_accuracy(runs, s), gain)]


def _costs(results: Path, name: str) -> list[float]:
    """Return each seed's time as a multiple of plain training's mean."""
    runs = _runs(results, name)
    seconds = [run["seconds"] for run in runs]
    # The study shares a search's steps with another run, but a user of this recipe pays for them.
    for index, first in enumerate(_runs(results, SEARCH_OF[name]) if name in SEARCH_OF else ()):
        seconds[index] += first["seconds"] * _turn(runs[index]) / first["steps"]
    plain = statistics.fmean(run["seconds"] for run in _runs(results, "plain"))
    return [own / plain for own in seconds]


def _turn(run: Record) -> int:
    """Return the step at which the search ended."""
    step: int = run["readings"][-1]["step"]
    return step


def _time(costs: Sequence[float]) -> str:
    mean, count = statistics.fmean(costs), len(costs)
    if count == 1:
        return f"{mean:.1f}"
    reach = stats.t.ppf(0.975, count - 1) * statistics.stdev(costs) / math.sqrt(count)
    return f"{mean:.1f} ± {reach:.1f}"


def recipes(results: Path) -> str:
    plain = _runs(results, "plain")
    rows = [
        [title, *_figures(_runs(results, name), plain), _time(_costs(results, name))]
        for name, title in _TITLES.items()
    ]
    header = ["exact accuracy", "its gain", "clean accuracy", "its gain", "time, × plain"]  # noqa: RUF001
    return markdown_table(["training", *header], rows)


def _candidates(results: Path) -> str:
    plain = _load(results, "choose-plain")
    runs = {name: _load(results, f"choose-{name}") for name in CANDIDATES}
    rows = [
        [name, *_figures([run], [plain]), f"{run['seconds'] / plain['seconds']:.2f}"]
        for name, run in runs.items()
        if "edit_kind" not in run["options"]
    ]
    return markdown_table(["candidate", "exact", "its gain", "clean", "its gain", "time"], rows)


def _kinds(results: Path) -> str:
    plain, stages = _load(results, "choose-plain"), ("one-typo", "one-synonym")
    rows = [
        [title, *_figures([_load(results, f"choose-{name}")], [plain], stages)]
        for name, title in ({"plain": "no edits"} | _KINDS).items()
    ]
    return markdown_table(
        ["trained on", "every typo", "its gain", "every synonym", "its gain"], rows
    )


def _searches(results: Path) -> str:
    verdict = _load(results, "searches")
    stages = {name: ATTACKS[name].title for name in SEARCHES} | {"worst": "worst case"}
    rows = [
        [
            title,
            f"{verdict['figures']['plain'][0]['accuracy'][stage]:.1f}",
            *(_signed(found["gains"][stage]) for found in verdict["comparisons"]),
        ]
        for stage, title in stages.items()
    ]
    gains = [f"gain of {_TITLES[found['name']]}" for found in verdict["comparisons"]]
    return markdown_table(["search", "accuracy of plain training", *gains], rows)


def _levels(results: Path) -> str:
    rows = []
    for name, unflooded in [*SEARCH_OF.items(), *((f"level-{b}", "plain") for b in LEVELS)]:
        runs = zip(SEEDS, _runs(results, name), _runs(results, unflooded), strict=False)
        rows += [
            [
                _TITLES.get(name, "a fixed level"),
                seed,
                f"{run['level']:.2g}",
                f"{run['search']['rule']}, step {_turn(run):,}" if run["search"] else "",
                f"{run['reversed_steps']:,}",
                *(_signed(_gain([run], [baseline], stage)) for stage in ("exact", "clean")),
            ]
            for seed, run, baseline in runs
        ]
    header = ["seed", "level", "rule, and end of the search", "steps reversed"]
    return markdown_table(["flooding", *header, "exact gain", "clean gain"], rows)


def _commands(results: Path) -> str:
    rows = []
    for name, title in {"sst2": "SST-2", "ag_news": "AG News"}.items():
        verdict = _load(results, f"command-{name}")
        (found,), (plain,) = verdict["comparisons"], verdict["figures"]["Plain training"]
        row = [title, verdict["examples"], f"`{found['outcome']}`"]
        for stage in ("exact", "clean"):
            row += [f"{plain['accuracy'][stage]:.1f}", _signed(found["gains"][stage])]
        rows.append(row)
    header = ["plain, exact", "exact gain", "plain, clean", "clean gain"]
    return markdown_table(["data", "rows judged", "verdict", *header], rows)


def tables(results: Path) -> str:
    parts = (recipes, _candidates, _kinds, _searches, _levels, _commands)
    return "\n".join(part(results) for part in parts)


def draw(results: Path, path: Path) -> None:
    figure, plain = Figure(figsize=(8, 4), layout="constrained"), _runs(results, "plain")
    axes = figure.subplots()
    axes.axhline(0, color="grey", linewidth=0.8)
    for name, title in _TITLES.items():
        gain = _gain(_runs(results, name), plain, "exact")
        cost, value = statistics.fmean(_costs(results, name)), gain["value"]
        reaches = None if name == "plain" else [[value - gain["low"]], [gain["high"] - value]]
        axes.errorbar(cost, value, reaches, fmt="o", capsize=3, label=title)
    axes.set_xlabel("training time, as a multiple of plain training")
    axes.set_ylabel("gain in exact accuracy, in points")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)
