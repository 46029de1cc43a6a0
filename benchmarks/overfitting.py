"""Where accordance turns on small models, and where their validation loss is lowest."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import markdown_table
from floodingx_ext import LevelSearch
from floodingx_ext._options import Parsed
from floodingx_ext._runs import Processes, choose_device
from floodingx_ext.data._named import DATASETS
from floodingx_ext.data._splits import DataSource, load_splits
from floodingx_ext.finetune._train import SEARCH, StoredRun, run_training, settings_for

Curve = dict[str, list[float]]

RESULTS = Path(__file__).parent / "results" / "overfitting.json"
_MODELS = {
    "BERT-tiny": {
        "model": "google/bert_uncased_L-2_H-128_A-2",
        "batch_size": 32,
        "learning_rate": 3e-4,
    },
    "MiniLM-L6": {
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "batch_size": 16,
        "learning_rate": 1e-4,
    },
}
_COLUMNS = ("step", "raw_loss", "accordance", "standard_error", "validation_loss")


class Case(NamedTuple):
    model: str
    dataset: str
    rows: int
    epochs: int
    max_length: int
    probe_every: int = 8
    seeds: int = 3

    def name(self, seed: int) -> str:
        return f"{self.model}-{self.dataset}-{self.rows}-seed{seed}".lower()


CASES = (
    Case("BERT-tiny", "sst2", 1024, epochs=10, max_length=48),
    Case("BERT-tiny", "sst2", 8192, epochs=8, max_length=48, probe_every=64, seeds=1),
    Case("BERT-tiny", "ag_news", 1024, epochs=10, max_length=32),
    Case("BERT-tiny", "mrpc", 1024, epochs=10, max_length=64),
    Case("BERT-tiny", "qnli", 1024, epochs=10, max_length=64, seeds=1),
    Case("BERT-tiny", "imdb", 1024, epochs=10, max_length=128, seeds=1),
    Case("MiniLM-L6", "sst2", 256, epochs=8, max_length=48),
    Case("MiniLM-L6", "ag_news", 256, epochs=8, max_length=32),
    Case("MiniLM-L6", "mrpc", 256, epochs=8, max_length=64),
)


def run(case: Case, seed: int, data: Path | None, folder: Path) -> Curve:
    source = DataSource(
        case.dataset, data, rows=case.rows, validation_rows=200, split_seed=seed, split_version=1
    )
    if case.dataset == "qnli" and data is not None:  # its development file, split in two
        source = dataclasses.replace(source, data_dir=None, file=data / "qnli" / "dev.tsv")
    options = {name: getattr(case, name) for name in ("epochs", "max_length", "probe_every")}
    settings = settings_for(SEARCH, Parsed(options, {**_MODELS[case.model], "seed": seed}))
    run_training(settings, load_splits(source), folder, Processes(choose_device(None)))
    readings = [event for event in StoredRun(folder).events() if event["event"] == "reading"]
    return {name: [round(reading[name], 5) for reading in readings] for name in _COLUMNS}


def _level(curve: Curve) -> str:
    search = LevelSearch()
    for step, loss, accordance, error, _ in zip(*map(curve.__getitem__, _COLUMNS), strict=True):
        search.update(int(step), loss, accordance, standard_error=error)
    level = search.result().level
    return "none" if level is None else f"{level:.2f}"


def _loss_at_best(curve: Curve) -> str:
    _, loss = min(zip(curve["validation_loss"], curve["raw_loss"], strict=True))
    return f"{loss:.2f}"


def tables(results: Path) -> str:
    curves, rows = json.loads(results.read_text()), []
    for case in CASES:
        seeds = [curves[case.name(seed)] for seed in range(case.seeds)]
        title = f"{case.model}, {DATASETS[case.dataset].title}, {case.rows:,}"
        rows.append([title, ", ".join(map(_level, seeds)), ", ".join(map(_loss_at_best, seeds))])
    header = ["model, data, rows", "level", "training loss at the lowest validation loss"]
    return markdown_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="a new file starts the runs")
    parser.add_argument("--data-dir", type=Path, help="a folder per data set (default: the hub)")
    parser.add_argument("--work", type=Path, default=Path("runs/overfitting"), help="for models")
    args = parser.parse_args()
    if not args.results.exists():
        curves = {
            case.name(seed): run(case, seed, args.data_dir, args.work / case.name(seed))
            for case in CASES
            for seed in range(case.seeds)
        }
        args.results.write_text(json.dumps(curves) + "\n")
    print(tables(args.results))


if __name__ == "__main__":
    main()
