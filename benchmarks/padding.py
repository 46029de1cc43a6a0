"""What batches or passes of like length save, and whether accordance shifts with such batches."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import describe_machine, seconds_of
from examples.labelled_text import SAMPLE
from floodingx_ext._runs.processes import Processes
from floodingx_ext.data._splits import DataSource, load_splits
from floodingx_ext.finetune import find_level
from floodingx_ext.finetune._train import Settings
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS
from floodingx_ext.finetune._train.runs import make_job

WAYS: dict[str, dict[str, Any]] = {
    "random": {},
    "passes": {"micro_batch_size": 8},
    "grouped": {"group_by_length": True},
}


def speed(args: argparse.Namespace) -> dict[str, Any]:
    splits, learners = load_splits(DataSource(file=args.file)), {}
    for way, options in WAYS.items():
        settings = Settings(method="plain", model=args.model, epochs=10**3, **options)
        learners[way] = Learner(
            make_job(settings, splits, Processes(args.device)), METHODS["plain"]
        )
        learners[way].step()
    seconds = dict.fromkeys(WAYS, 0.0)
    for _ in range(args.steps):  # in turns, so that all meet the same machine
        for way, learner in learners.items():
            seconds[way] += seconds_of(learner.step, args.device)
    lengths, result = learners["grouped"].job.schedule.lengths, {}
    assert lengths is not None
    for way, learner in learners.items():
        job, schedule = learner.job, learner.job.schedule
        tokens = sum(
            len(part) * max(lengths[row] for row in part)
            for batch in map(schedule.rows, range(schedule.steps_per_epoch))
            for part in job.classifier.passes(splits.train.texts, batch, job.rows_per_pass)
        )
        rows = sum(len(schedule.rows(step + 1)) for step in range(args.steps))
        result[way] = {"rows_a_second": rows / seconds[way], "padding": 1 - sum(lengths) / tokens}
    return {"machine": describe_machine(args.device), "model": args.model, **result}


def shift(args: argparse.Namespace) -> dict[str, Any]:
    result = {}
    for way in ("random", "grouped"):
        options = {"model": args.model, "device": args.device, **WAYS[way]}
        options |= {"rows": 1024, "validation_rows": 64, "learning_rate": 3e-4, "probe_every": 16}
        searches = [
            find_level(
                args.file,
                seed=seed,
                output=args.out / f"padding-{way}-{seed}",
                **options,
            ).search
            for seed in range(args.seeds)
        ]
        found = [search for search in searches if search is not None]
        readings = zip(*(search.history for search in found), strict=True)
        by_step = [[reading.accordance for reading in seeds] for seeds in readings]
        result[way] = {
            "mean_accordance": [round(statistics.fmean(seeds), 3) for seeds in by_step],
            "spread_between_seeds": [round(statistics.stdev(seeds), 3) for seeds in by_step],
        }
    return {"model": args.model, **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "shift"])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--file", type=Path, default=SAMPLE, help="texts and labels")
    parser.add_argument("--steps", type=int, default=60, help="steps to time")
    parser.add_argument("--seeds", type=int, default=3, help="searches of each kind; at least 2")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    result = json.dumps((speed if args.measure == "speed" else shift)(args))
    (args.out / f"padding-{args.measure}.json").write_text(result + "\n")
    print(result)


if __name__ == "__main__":
    main()
