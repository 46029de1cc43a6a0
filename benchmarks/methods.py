"""The time of a training step under each of the paper's methods, in one run."""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import describe_machine, markdown_table, seconds_of
from examples.labelled_text import SAMPLE
from floodingx_ext import probe_accordance
from floodingx_ext._options import Parsed
from floodingx_ext._runs.processes import Processes
from floodingx_ext.data._splits import DataSource, load_splits
from floodingx_ext.finetune._train import Settings, settings_for
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS
from floodingx_ext.finetune._train.methods.flooding import default_probe_every
from floodingx_ext.finetune._train.probing import probe_loss, probe_rows
from floodingx_ext.finetune._train.runs import make_job
from floodingx_ext.finetune._train.schedule import Schedule

TRAINING_ROWS = {"sst2": 67_349, "qnli": 104_743, "mrpc": 3_668, "ag_news": 108_000, "imdb": 22_500}
_ONE_PASS = ["plain", "flooding", "flooding-x"]  # these differ little, so they get every turn
_SLOW = ["pgd", "freelb", "tavat", "infobert"]


def measure(model: str, file: Path, steps: int, device: torch.device) -> dict[str, Any]:
    splits = load_splits(DataSource(file=file))
    learners = {}
    for method in _ONE_PASS + _SLOW:
        # A level above the loss reverses every step, which is flooding's dearer case.
        own: dict[str, Any] = {"flooding": {"level": 9}, "flooding-x": {"probe_every": 10**9}}
        settings = settings_for(
            method, Parsed(own.get(method, {}), {"model": model, "batch_size": 32})
        )
        learners[method] = Learner(make_job(settings, splits, Processes(device)), METHODS[method])
        learners[method].step()
    job = learners["flooding-x"].job
    batches = list(itertools.islice(probe_rows(job), job.settings.probe_batches))

    def probe() -> None:
        probe_accordance(job.classifier.model, probe_loss(job), batches)

    seconds: dict[str, dict[int, float]] = {method: {} for method in learners}
    probe_seconds = []
    for step in range(steps):  # in turns and on the same rows, so that each ratio is fair
        turn = _ONE_PASS[step % 3 :] + _ONE_PASS[: step % 3]
        for method in turn + (_SLOW if step % 8 == 0 else []):
            learners[method].steps_done = step
            seconds[method][step] = seconds_of(learners[method].step, device)
        if step % 16 == 0:
            probe_seconds.append(seconds_of(probe, device))

    plain = seconds["plain"]
    probe_in_steps = statistics.median(probe_seconds) / statistics.mean(plain.values())
    ratios = {
        method: statistics.quantiles([times[s] / plain[s] for s in times], method="inclusive")
        for method, times in seconds.items()
    }
    defaults = Settings()
    intervals = {
        name: default_probe_every(Schedule(defaults, rows), defaults.probe_batches)
        for name, rows in TRAINING_ROWS.items()
    }
    return {
        "machine": describe_machine(device),
        "model": model,
        "rows": len(splits.train),
        "steps": steps,
        "mean_seconds": {
            method: statistics.mean(times.values()) for method, times in seconds.items()
        },
        "quartiles_to_plain": ratios,
        "probe_in_plain_steps": probe_in_steps,
        "probe_every": intervals,
        "flooding_x_with_probes": {
            name: ratios["flooding-x"][1] + probe_in_steps / interval
            for name, interval in intervals.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--file", type=Path, default=SAMPLE, help="texts and labels")
    parser.add_argument("--steps", type=int, default=48, help="at least 9")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    result = measure(args.model, args.file, args.steps, args.device)
    (args.out / f"methods-{args.device.type}.json").write_text(json.dumps(result, indent=1) + "\n")
    rows = [
        (method, f"{result['mean_seconds'][method]:.3f}", f"{median:.2f} ({low:.2f}-{high:.2f})")
        for method, (low, median, high) in result["quartiles_to_plain"].items()
    ]
    print(markdown_table(["method", "seconds a step", "x plain, without probes"], rows))
    print(f"A probe takes as long as {result['probe_in_plain_steps']:.1f} plain steps.\n")
    amortised = [
        (name, result["probe_every"][name], f"{ratio:.2f}")
        for name, ratio in result["flooding_x_with_probes"].items()
    ]
    print(markdown_table(["rows as in", "steps between probes", "Flooding-X, x plain"], amortised))


if __name__ == "__main__":
    main()
