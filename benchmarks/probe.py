"""The whole probe as a multiple of the model's own passes, with its peak memory."""

import argparse
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BertConfig, BertForSequenceClassification

from benchmarks.timing import describe_machine, markdown_table, peak_extra_megabytes, time_calls
from floodingx_ext import probe_accordance

Batch = dict[str, Tensor]
BATCHES, ROWS, TOKENS = 8, 32, 24
_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_MOST_CLASSES_FOR_TORCHJD = 4  # it runs the whole batch backward once for every class


def _by_autograd(model: Any, batch: Batch, classes: Tensor) -> Iterable[Tensor]:
    for label in classes:
        loss = model(**{key: value[batch["labels"] == label] for key, value in batch.items()}).loss
        yield torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, model.parameters())])


def _by_torchjd(model: Any, batch: Batch, classes: Tensor) -> Iterable[Tensor]:
    from torchjd.autojac import jac

    losses = F.cross_entropy(model(batch["input_ids"]).logits, batch["labels"], reduction="none")
    means = torch.stack([losses[batch["labels"] == label].mean() for label in classes])
    return torch.cat([part.flatten(1) for part in jac(means, list(model.parameters()))], 1)


def _peer(
    gradients: Callable[..., Iterable[Tensor]], model: Any, batches: Sequence[Batch]
) -> float:
    """Keep one sum per class, which is the least that a loop over the batches can keep."""
    sums: dict[int, Tensor] = {}
    within, sizes = 0.0, []

    def square(vector: Tensor) -> float:
        return vector.square().sum().item()  # dot loses three digits at this length

    for batch in batches:
        classes, total = batch["labels"].unique(), None
        for label, flat in zip(classes.tolist(), gradients(model, batch, classes), strict=True):
            unit = flat.div_(square(flat) ** 0.5)
            total = unit.clone() if total is None else total.add_(unit)
            sums[label] = sums[label].add_(unit) if label in sums else unit
        assert total is not None
        within += square(total) - len(classes)
        sizes.append(classes)
    counts = torch.cat(sizes).bincount()
    pairs = counts.sum() ** 2 - counts.square().sum() - sum(len(c) ** 2 - len(c) for c in sizes)
    apart = sum(map(square, sums.values()))
    return (square(functools.reduce(Tensor.add_, sums.values())) - apart - within) / pairs.item()


def measure(classes: int, rounds: int, with_peers: bool, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    model = (
        BertForSequenceClassification(BertConfig(num_labels=classes, **_SIZES)).to(device).eval()
    )
    ids, labels = (
        torch.randint(30522, (BATCHES, ROWS, TOKENS)),
        torch.randint(classes, (BATCHES, ROWS)),
    )
    batches = [
        {"input_ids": x.to(device), "labels": y.to(device)}
        for x, y in zip(ids, labels, strict=True)
    ]

    def passes() -> None:
        for batch in batches:
            torch.autograd.grad(model(**batch).loss, model.parameters())

    calls: dict[str, Callable[[], float | None]] = {
        "passes": passes,
        "floodingx_ext": lambda: (
            probe_accordance(model, lambda b: model(**b).loss, batches).accordance
        ),
    }
    if with_peers:
        calls["plain PyTorch"] = functools.partial(_peer, _by_autograd, model, batches)
        if classes <= _MOST_CLASSES_FOR_TORCHJD:
            calls["TorchJD"] = functools.partial(_peer, _by_torchjd, model, batches)
    found: dict[str, dict[str, Any]] = {name: {} for name in calls}
    for name, call in calls.items():
        run = functools.partial(lambda own, call: own.update(value=call()), found[name], call)
        found[name]["extra_megabytes"] = peak_extra_megabytes(run, device)
    timings = time_calls(calls, device, rounds, seconds_each=20)
    for name, timing in timings.items():
        found[name]["milliseconds"] = timing._asdict()
        found[name]["times_passes"] = timing.median / timings["passes"].median
    size = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    return {"gradient_megabytes": size, "bound": min(2 * classes, BATCHES) + 4, "ways": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[2, 4, 16, 77])
    parser.add_argument("--rounds", type=int, default=3, help="at least 2")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    cases = {k: measure(k, args.rounds, args.peers, args.device) for k in args.classes}
    result = {"machine": describe_machine(args.device), "by_classes": cases}
    (args.out / f"probe-{args.device.type}.json").write_text(json.dumps(result, indent=1) + "\n")
    rows = [
        (
            classes,
            name,
            f"{way['times_passes']:.2f}",
            f"{way['extra_megabytes'] / case['gradient_megabytes']:.1f}",
            "" if way["value"] is None else f"{way['value']:.7f}",
        )
        for classes, case in cases.items()
        for name, way in case["ways"].items()
    ]
    print(markdown_table(["classes", "way", "x passes", "gradients of memory", "value"], rows))


if __name__ == "__main__":
    main()
