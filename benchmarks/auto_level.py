"""What ``Flooding(model, "auto")`` costs in clean accuracy, on tasks of 2 to 77 classes."""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn

from benchmarks.timing import markdown_table
from floodingx_ext import Flooding

RESULTS = Path(__file__).parent / "results" / "auto-level.json"
SEEDS, STEPS, BATCH_SIZE, WIDTH = (1, 2, 3), 640, 32, 64
WAYS = ("plain", "auto", "rise")  # the rule "rise" shows what a level can cost

Rows = tuple[Any, Any]


def _digits(label_of: Callable[[Any], Any]) -> Rows:
    images, digits = datasets.load_digits(return_X_y=True)
    return images / 16, label_of(digits)


def _pairs_of_digits(classes: int) -> Rows:
    """Two images side by side show a number. No image is both trained on and judged."""
    images, digits = _digits(lambda digits: digits)
    random, halves = numpy.random.default_rng(0), []
    for pool in numpy.array_split(random.permutation(len(digits)), 2):
        tens, ones = random.choice(pool, (2, 300_000 // classes))
        numbers = 10 * digits[tens] + digits[ones]
        kept = numpy.flatnonzero(numbers < classes)[:2048]
        halves.append((numpy.hstack([images[tens], images[ones]])[kept], numbers[kept]))
    inputs, labels = zip(*halves, strict=True)
    return numpy.vstack(inputs), numpy.hstack(labels)


def _tumours() -> Rows:
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    return (features - features.mean(0)) / features.std(0), labels


# The rows, and how many of the first are trained on.
TASKS: dict[str, tuple[Callable[[], Rows], int]] = {
    "breast cancer": (_tumours, 256),
    "odd or even digit": (lambda: _digits(lambda digits: digits % 2), 512),
    "digit modulo 4": (lambda: _digits(lambda digits: digits % 4), 512),
    "digits": (lambda: _digits(lambda digits: digits), 512),
    "numbers below 30": (lambda: _pairs_of_digits(30), 1024),
    "numbers below 77": (lambda: _pairs_of_digits(77), 2048),
}


def _block(inputs: int) -> nn.Module:
    """Accordance turns in few runs of a bare MLP, so that "auto" would seldom flood."""
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Dropout(0.1))


def train(x: Tensor, y: Tensor, rows: int, seed: int, way: str) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = nn.Sequential(_block(x.size(1)), _block(WIDTH), nn.Linear(WIDTH, int(y.max()) + 1))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def loss_fn(batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    def epoch() -> list[tuple[Tensor, Tensor]]:
        return [(x[own], y[own]) for own in torch.randperm(rows).split(BATCH_SIZE)]

    probed = epoch()
    flooding = Flooding(model, 0)
    if way != "plain":
        flooding = Flooding(
            model,
            "auto",
            loss_fn=loss_fn,
            batches=probed,
            probe_every=len(probed) // 4,  # the default, without its warning on short epochs
            threshold="rise" if way == "rise" else None,
        )
    for batch in (batch for _ in range(STEPS // len(probed)) for batch in epoch()):
        optimizer.zero_grad()
        flooding(loss_fn(batch)).backward()
        optimizer.step()
    judged = slice(max(rows, len(y) // 2 if len(y) > 2000 else 0), None)
    accuracy = (model.eval()(x[judged]).argmax(1) == y[judged]).double().mean().item()
    return {"accuracy": 100 * accuracy, "level": flooding.level}


def measure(name: str) -> dict[str, Any]:
    make, rows = TASKS[name]
    inputs, labels = make()
    x, y = torch.tensor(inputs, dtype=torch.float32), torch.tensor(labels)
    if len(y) < 2000:  # these come sorted by writer or by patient
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        x, y = x[order], y[order]
    runs = {way: [train(x, y, rows, seed, way) for seed in SEEDS] for way in WAYS}
    return {"classes": int(y.max()) + 1, "rows": rows, **runs}


def report(tasks: dict[str, Any]) -> str:
    rows = []
    for name, own in tasks.items():
        plain, auto, rise = (statistics.fmean(r["accuracy"] for r in own[way]) for way in WAYS)
        levels = ", ".join(f"{r['level']:.2g}" if r["level"] else "none" for r in own["auto"])
        changes = [f"{auto - plain:+.1f}", levels, f"{rise - plain:+.1f}"]
        rows.append([name, own["classes"], own["rows"], f"{plain:.1f}", *changes])
    header = ["task", "classes", "rows", "plain", '"auto"', "its level by seed", 'the rule "rise"']
    return markdown_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="a new file starts the runs")
    path = parser.parse_args().results
    torch.set_num_threads(1)
    tasks = json.loads(path.read_text()) if path.exists() else {}
    for name in (name for name in TASKS if name not in tasks):
        tasks[name] = measure(name)
        path.write_text(json.dumps(tasks) + "\n")
    print(report(tasks))


if __name__ == "__main__":
    main()
