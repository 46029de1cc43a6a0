"""The study of BERT-base on SST-2: records what its commands made, and prints its tables."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.evidence import gain_row
from benchmarks.timing import markdown_table
from floodingx_ext import LevelSearch
from floodingx_ext._flooding import draw_accordance, draw_losses
from floodingx_ext._runs import RESULT
from floodingx_ext._utils import new_figure, saved_figure
from floodingx_ext.finetune._train import SEARCH, StoredRun, first_turn, readings_in
from floodingx_ext.robustness._attacks.folder import RECORDS, AttackFolder

Record = Mapping[str, Any]

RESULTS = Path(__file__).parent / "results" / "bert-base.json"
_STAGES = {
    "clean": "no attack",
    "one-typo": "every typo",
    "one-synonym": "every synonym",
    "exact": "every typo and synonym",
    "wordnet-swap": "WordNet-Swap",
    "wordnet-swap-margin": "WordNet-Swap by margin",
    "mlm-swap": "MLM-Swap",
    "mlm-swap-margin": "MLM-Swap by margin",
    "worst": "the worst case of all searches",
}


def record(folder: Path, results: Path) -> None:
    """Add the plain runs, attacks and verdicts in ``folder`` to those that are already recorded."""
    study: dict[str, Any] = {"runs": {}, "attacks": {}, "verdicts": {}}
    study |= json.loads(results.read_text()) if results.exists() else {}
    for run in map(StoredRun, sorted(folder.iterdir())):
        if (stored := run.readable_description()) and stored["settings"]["method"] == SEARCH:
            readings = [event for event in run.events() if event["event"] == "reading"]
            study["runs"][run.path.name] = {"versions": stored["versions"], "readings": readings}
    for path in sorted(folder.glob(f"**/{RESULT}")):
        if path.with_name(RECORDS).exists():  # a training run has a result too
            attack = AttackFolder(path.parent)
            described, result = attack.description(), attack.result()
            accuracy = study["attacks"].setdefault(described["model"], {})
            accuracy["clean"] = result["clean"]["value"]
            accuracy[described["settings"]["attack"]] = result["aua"]["value"]
    for path in sorted(folder.glob("*/verdict.json")):
        verdict = json.loads(path.read_text())
        kept = ("examples", "figures", "comparisons")
        study["verdicts"][path.parent.name] = {key: verdict[key] for key in kept}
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


def _accuracies(study: Record) -> str:
    models = study["attacks"]
    rows = [
        [title, *(f"{own[stage]:.1f}" if stage in own else "" for own in models.values())]
        for stage, title in _STAGES.items()
        if any(stage in own for own in models.values())
    ]
    return markdown_table(["accuracy under", *(Path(name).name for name in models)], rows)


def _gains(verdict: Record) -> str:
    plain, *flooded = (seeds[0] for seeds in verdict["figures"].values())
    titles = [f"flooding at {own['flood_level']:.2g} gains" for own in flooded]
    rows = [
        gain_row(title, verdict, stage)
        for stage, title in _STAGES.items()
        if stage in plain["accuracy"]
    ]
    return markdown_table(["accuracy under", "plain training", *titles], rows)


def tables(results: Path) -> list[str]:
    study = json.loads(results.read_text())
    return [_turns(study), _accuracies(study), *map(_gains, study["verdicts"].values())]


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
