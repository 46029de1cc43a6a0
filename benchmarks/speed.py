"""Time accordance beside its peers and the read floor. Writes a table, JSON and a plot."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.floor import read_floor
from benchmarks.gradients import bert_gradients
from benchmarks.peers import Peers, few_gradient_peers, float64_accordance, many_gradient_peers
from benchmarks.report import FLOOR, OURS, plot, tables
from benchmarks.timing import Call, describe_machine, peak_extra_megabytes, time_calls
from floodingx_ext import accordance, gram
from floodingx_ext._accordance import native


class Case(NamedTuple):
    model: str
    gradients: int
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return f"BERT-{self.model}, {self.gradients} x {str(self.dtype).removeprefix('torch.')}"


FULL = [
    *(
        Case("base", count, dtype)
        for dtype in (torch.float32, torch.bfloat16)
        for count in (2, 4, 8)
    ),
    *(Case("tiny", 2), Case("tiny", 16), Case("tiny", 64)),
    *(Case("micro", 2), Case("micro", 128), Case("micro", 1280)),
]
GRAM_SHAPES = [(256, 65_536), (1024, 32_768)]
QUICK = [Case("tiny", 2), Case("micro", 32)]


def measure(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    listed = bert_gradients(case.model, case.gradients, not args.offline, args.device)
    listed = [[tensor.to(case.dtype) for tensor in gradient] for gradient in listed]
    labels = [index % 2 for index in range(case.gradients)]
    expected = float64_accordance(list(zip(*listed, strict=True)))
    grads: list[list[Tensor]] | dict[int, Tensor]
    if case.gradients <= 8:
        grads, tensors = listed, [tensor for gradient in listed for tensor in gradient]
        peers = few_gradient_peers(listed, compiled=not args.quick)
    else:  # per-sample gradients come stacked
        tensors = [torch.stack(column) for column in zip(*listed, strict=True)]
        grads = dict(enumerate(tensors))
        peers = many_gradient_peers(tensors, compiled=not args.quick)
    del listed

    ours = _on_each_instruction_set(lambda: accordance(grads, labels), args.device)
    errors = {name: abs(call().item() - expected) for name, call in (ours | peers).items()}
    calls = {FLOOR: read_floor(tensors), **ours, **peers}
    return {"case": str(case), "accordance": expected, **_timed(calls, errors, tensors, args)}


def measure_gram(count: int, length: int, args: argparse.Namespace) -> dict[str, Any]:
    """The error is the largest of any product, over the norms of its two rows."""
    rows = torch.randn(count, length, device=args.device) + 0.5
    exact = rows.double() @ rows.double().T
    scale = exact.diagonal().sqrt().outer(exact.diagonal().sqrt())
    ways = _on_each_instruction_set(lambda: gram(rows), args.device)
    ways["x @ x.T"] = lambda: rows @ rows.T
    errors = {name: ((call() - exact) / scale).abs().max().item() for name, call in ways.items()}
    timed = _timed({FLOOR: read_floor([rows]), **ways}, errors, [rows], args)
    return {"case": f"gram, {count:,} x {length:,} float32", **timed}


def _on_each_instruction_set(call: Callable[[], Tensor], device: torch.device) -> Peers:
    usual = native.instruction_set()

    def on_avx2() -> Tensor:
        native.select_instruction_set("avx2")
        result = call()
        native.select_instruction_set(usual)
        return result

    has_two = usual == "avx512" and device.type == "cpu"
    return {OURS: call, f"{OURS} on AVX2": on_avx2} if has_two else {OURS: call}


def _timed(
    calls: Mapping[str, Call],
    errors: Mapping[str, float],
    read: list[Tensor],
    args: argparse.Namespace,
) -> dict[str, Any]:
    size = sum(tensor.nbytes for tensor in read)
    rows = {
        name: {
            "milliseconds": timing._asdict(),
            "gigabytes_per_second": size / timing.median / 1e6,
            "extra_megabytes": peak_extra_megabytes(calls[name], args.device),
            "error": errors.get(name),
        }
        for name, timing in time_calls(calls, args.device, 3 if args.quick else 21).items()
    }
    return {"bytes": size, "contenders": rows}


def host_microseconds_per_tensor(device: torch.device) -> float:
    """Time the whole call on 2 x 201 tensors of one value, where the kernel has nothing to read."""
    grads = [[torch.ones(1, 1, device=device) for _ in range(201)] for _ in range(2)]
    timing = time_calls({OURS: lambda: accordance(grads, [0, 1])}, device, 11)[OURS]
    return timing.median * 1e3 / 402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small models, no torch.compile")
    parser.add_argument("--offline", action="store_true", help="build models from their configs")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="a folder")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    stem = args.out / f"speed-{args.device.type}"
    results: dict[str, Any] = {
        "format": 1,
        "machine": describe_machine(args.device),
        "pretrained": not args.offline,
        "host_microseconds_per_tensor": host_microseconds_per_tensor(args.device),
        "cases": [],
    }
    for case in QUICK if args.quick else FULL:
        print(f"Measuring {case}", flush=True)
        results["cases"].append(measure(case, args))
        stem.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    results["cases"] += [measure_gram(*shape, args) for shape in GRAM_SHAPES if not args.quick]
    stem.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    stem.with_suffix(".md").write_text(tables(results))
    print(tables(results))
    plot(results, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
