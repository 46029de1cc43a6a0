"""The time of an epoch on edits, with the editing itself, as a multiple of a plain epoch."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import describe_machine, seconds_of
from examples.labelled_text import SAMPLE
from floodingx_ext._options import Parsed
from floodingx_ext._runs import Processes
from floodingx_ext.data import DataSource, load_splits
from floodingx_ext.finetune._train import EDIT_SHARE, settings_for
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS
from floodingx_ext.finetune._train.runs import make_job

_RECIPES = {
    "plain": ("plain", None),
    "edits": ("plain", EDIT_SHARE),
    "consistency": ("consistency", None),
}


def measure(args: argparse.Namespace, is_grouped: bool) -> dict[str, Any]:
    splits, learners = load_splits(DataSource(file=args.file, rows=args.rows)), {}
    for name, (method, edits) in _RECIPES.items():
        settings = settings_for(
            method,
            Parsed(
                {"edits": edits} if edits else {},
                {"model": args.model, "group_by_length": is_grouped},
            ),
        )
        job = make_job(settings, splits, Processes(args.device))
        learners[name] = Learner(job, METHODS[method])
        learners[name].step()
        learners[name].steps_done = job.schedule.steps_per_epoch  # the next step edits anew
    seconds = dict.fromkeys(learners, 0.0)
    for _ in range(job.schedule.steps_per_epoch):  # in turns, so that all meet the same machine
        for name, learner in learners.items():
            seconds[name] += seconds_of(learner.step, args.device)
    return {"seconds": seconds, "to_plain": {n: s / seconds["plain"] for n, s in seconds.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--file", type=Path, default=SAMPLE, help="texts and labels")
    parser.add_argument("--rows", type=int, help="the size of a sample of the file")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    result = {"machine": describe_machine(args.device), "model": args.model, "rows": args.rows}
    result |= {"random": measure(args, False), "grouped": measure(args, True)}
    (args.out / f"edits-{args.device.type}.json").write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
