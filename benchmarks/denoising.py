"""How near ``denoise=True`` comes to a planted truth, and how often ± 2 errors cover it."""

import argparse
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import markdown_table
from floodingx_ext import AccordanceMonitor

RESULTS = Path(__file__).parent / "results" / "denoising.json"
WIDTH, VARIANCE, REPEATS = 256, 80.0, 100  # each true gradient has length 1
TRUTHS = (-0.8, 0.0, 0.5, 1.0)
SIZES = ((8, 20), (8, 200), (32, 50), (256, 20))  # rows a group, and steps


def measured(truth: float, rows: int, steps: int, seed: int) -> dict[str, float]:
    """The loss is the mean of a linear model's outputs, so a row's gradient is the row itself."""
    generator = torch.Generator().manual_seed(seed)
    first, second = torch.linalg.qr(torch.randn(WIDTH, 2, generator=generator)).Q.T
    means = torch.stack([first, truth * first + math.sqrt(1 - truth**2) * second])
    spectrum = torch.arange(1, WIDTH + 1) ** -0.5
    spread = (VARIANCE * spectrum / spectrum.sum()).sqrt()
    model, labels = torch.nn.Linear(WIDTH, 1, bias=False), torch.arange(2 * rows) % 2
    monitor = AccordanceMonitor(model, denoise=True)
    for _ in range(steps):
        x = means[labels] + spread * torch.randn(2 * rows, WIDTH, generator=generator)
        with monitor(labels, ends_step=True):
            model(x).mean().backward()
    return monitor.metrics()


def measure(truth: float, rows: int, steps: int) -> dict[str, Any]:
    runs = [measured(truth, rows, steps, seed) for seed in range(REPEATS)]
    told = [run for run in runs if not math.isnan(run["denoised_accordance"])]
    covered = [abs(r["denoised_accordance"] - truth) <= 2 * r["denoised_error"] for r in told]
    return {
        "plain": statistics.fmean(run["accordance"] for run in runs),
        "told": len(told),
        "covered": sum(covered),
        "mean": statistics.fmean(r["denoised_accordance"] for r in told) if told else None,
        "error": statistics.fmean(r["denoised_error"] for r in told) if told else None,
    }


def report(cases: dict[str, Any]) -> str:
    def cell(own: dict[str, Any]) -> str:
        denoised = f"{own['mean']:+.2f} ± {own['error']:.2f}" if own["told"] else "NaN"
        return f"{own['plain']:+.2f} → {denoised} ({own['covered']} of {own['told']})"

    rows = [[n, steps, *(cell(cases[f"{t} {n} {steps}"]) for t in TRUTHS)] for n, steps in SIZES]
    return markdown_table(["rows a group", "steps", *(f"truth {t:g}" for t in TRUTHS)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="a new file starts the runs")
    path = parser.parse_args().results
    torch.set_num_threads(1)
    cases = json.loads(path.read_text()) if path.exists() else {}
    for (rows, steps), truth in itertools.product(SIZES, TRUTHS):
        if (name := f"{truth} {rows} {steps}") not in cases:
            cases[name] = measure(truth, rows, steps)
            path.write_text(json.dumps(cases) + "\n")
    print(report(cases))


if __name__ == "__main__":
    main()
