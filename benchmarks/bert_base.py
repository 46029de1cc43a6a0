"""The study of BERT-base on SST-2: records what its commands made, and prints its tables."""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.timing import markdown_table
from floodingx_ext import LevelSearch
from floodingx_ext._flooding import draw_accordance, draw_losses
from floodingx_ext._runs import RESULT
from floodingx_ext._utils import new_figure, saved_figure
from floodingx_ext.finetune._train import SEARCH, StoredRun, first_turn, readings_in
from floodingx_ext.robustness._attacks.folder import AttackFolder, read_model
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT
from floodingx_ext.robustness._judging.attacked import EVERY_EDIT, MARGIN, WORST
from floodingx_ext.robustness._judging.metrics import formatted, paired_difference

Record = Mapping[str, Any]

RESULTS = Path(__file__).parent / "results" / "bert-base.json"
_STAGES = {
    "clean": "no attack",
    "one-typo": "every typo",
    "one-synonym": "every synonym",
    EVERY_EDIT: "every typo and synonym",
    "wordnet-swap": "WordNet-Swap",
    "wordnet-swap-margin": "WordNet-Swap by margin",
    "mlm-swap": "MLM-Swap",
    "mlm-swap-margin": "MLM-Swap by margin",
    MARGIN: "all four searches",
    WORST: "those, and the texts found against the other models",
}
_PARTS = {
    EVERY_EDIT: set(EXACT),
    MARGIN: {"wordnet-swap", "wordnet-swap-margin", "mlm-swap", "mlm-swap-margin"},
}


def _judged(folder: Path) -> dict[str, Any]:
    """Each row's outcome is kept, so that models from different machines can still be paired."""
    model = dataclasses.replace(read_model("", folder, None), fooling={})
    right = {stage: rows for stage, rows in model.right.items() if stage in _STAGES}
    right.pop(WORST, None)  # only a verdict has tried the texts that fooled other models
    for stage, attacks in _PARTS.items():
        if not attacks <= model.attacks.keys():  # or a missing attack would look like a gain
            right.pop(stage, None)
    return {
        "rows": [record["row"] for record in next(iter(model.attacks.values())).records],
        "right": {stage: "".join(str(int(ok)) for ok in rows) for stage, rows in right.items()},
        "accuracy": {stage: 100 * statistics.fmean(rows) for stage, rows in right.items()},
    }


def record(folder: Path, results: Path) -> None:
    """Add the plain runs, attacks and verdicts in ``folder`` to those that are already recorded."""
    study: dict[str, Any] = {"runs": {}, "attacks": {}, "worst_gains": {}}
    study |= json.loads(results.read_text()) if results.exists() else {}
    for run in map(StoredRun, sorted(folder.iterdir())):
        if (stored := run.readable_description()) and stored["settings"]["method"] == SEARCH:
            readings = [event for event in run.events() if event["event"] == "reading"]
            study["runs"][run.path.name] = {"versions": stored["versions"], "readings": readings}
    finished = (path.parent for path in sorted(folder.glob(f"**/{RESULT}")))
    one_attack_by_model = {path.parent: path for path in finished if path.name in ATTACKS}
    for attacks, attack in one_attack_by_model.items():
        name = Path(AttackFolder(attack).description()["model"]).name
        study["attacks"][name] = _judged(attacks)
    for path in sorted(folder.glob("*/verdict.json")):
        for found in json.loads(path.read_text())["comparisons"]:
            study["worst_gains"][Path(found["name"]).name] = found["gains"][WORST]
    results.write_text(json.dumps(study) + "\n")


def _turns(study: Record) -> str:
    rows = []
    for name, run in study["runs"].items():
        readings = run["readings"]
        search = first_turn(readings, LevelSearch())
        best = min(readings, key=lambda reading: reading["validation_loss"])
        level = "none" if search.level is None else f"{search.level:.3f}"
        lowest = f"{best['raw_loss']:.3f}, at step {best['step']:,}"
        rows.append([name, f"{readings[-1]['step']:,}", lowest, level, search.explanation])
    header = ["run", "steps read", "training loss at the lowest validation loss", "level", "turn"]
    return markdown_table(header, rows)


def _by_stage(corner: str, columns: Mapping[str, Mapping[str, str]]) -> str:
    rows = [
        [title, *(column.get(stage, "") for column in columns.values())]
        for stage, title in _STAGES.items()
        if any(stage in column for column in columns.values())
    ]
    return markdown_table([corner, *columns], rows)


def _accuracies(study: Record) -> str:
    columns = {
        name: {stage: f"{value:.1f}" for stage, value in model["accuracy"].items()}
        for name, model in study["attacks"].items()
    }
    return _by_stage("accuracy under", columns)


def _paired(model: Record, plain: Record) -> dict[str, Any]:
    gains = {}
    for stage in model["right"].keys() & plain["right"].keys():
        pairs = zip(model["right"][stage], plain["right"][stage], strict=True)
        gains[stage] = paired_difference([[int(ours) - int(theirs) for ours, theirs in pairs]])
    return gains


def _gains(study: Record) -> str:
    """A model named turn-2 is paired with plain-2, if they met the same rows."""
    columns = {}
    for name, model in study["attacks"].items():
        baseline = f"plain-{name.rpartition('-')[2]}"
        plain = study["attacks"].get(baseline, {})
        if name != baseline and "rows" in model and plain.get("rows") == model["rows"]:
            gains = _paired(model, plain)
            if name in study["worst_gains"]:
                gains[WORST] = study["worst_gains"][name]
            columns[f"{name} over {baseline}"] = {s: formatted(g, True) for s, g in gains.items()}
    return _by_stage("gain under", columns)


def tables(results: Path) -> list[str]:
    study = json.loads(results.read_text())
    return [_turns(study), _accuracies(study), _gains(study)]


def plot(results: Path) -> None:
    runs = json.loads(results.read_text())["runs"]
    figure = new_figure(3 + 3.5 * len(runs), 4.6)
    columns = figure.subplots(2, len(runs), sharex="col", sharey="row", squeeze=False).T
    for (losses, accordance), (name, run) in zip(columns, runs.items(), strict=True):
        readings = list(map(vars, readings_in(run["readings"])))
        draw_losses(losses, readings)
        draw_accordance(accordance, readings, None)
        if level := first_turn(run["readings"], LevelSearch()).level:
            losses.axhline(level, color="C2", linewidth=1, label="level of the turn")
        losses.set_title(name)
        accordance.set_xlabel("step")
    for axes, label in zip(columns[0], ("loss", "accordance"), strict=True):
        axes.set_ylabel(label)
        axes.legend(fontsize="small")
    saved_figure(figure, results.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the figure lies beside it")
    parser.add_argument("--record", type=Path, help="the folder that holds the runs to add")
    args = parser.parse_args()
    if args.record:
        record(args.record, args.results)
        plot(args.results)
    print("\n".join(tables(args.results)))


if __name__ == "__main__":
    main()
