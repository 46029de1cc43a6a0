"""A step with accordance as a multiple of the plain step, with its operator calls and memory."""

import argparse
import importlib.util
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import monitor_peers as ways
from benchmarks.monitor_models import MODELS
from benchmarks.monitor_peers import Job, Step
from benchmarks.timing import describe_machine, markdown_table, time_calls


class Case(NamedTuple):
    model: str
    rows: int
    length: int  # tokens, or the side of an image
    classes: int


CASES = {
    **{f"bert6-{classes}": Case("bert6", 32, 24, classes) for classes in (2, 4, 16, 32)},
    "bert-base": Case("bert-base", 32, 64, 2),
    "resnet18-224": Case("resnet18", 32, 224, 10),
    "resnet18-32": Case("resnet18", 128, 32, 10),
    "host": Case("narrow", 4, 4, 2),  # BERT-base's calls on tiny tensors: the host's own time
    **{name: Case(name, 16, 64, 4) for name in ("llama", "qwen3", "gemma2", "phi3", "mixtral")},
    **{name: Case(name, 16, 64, 4) for name in ("llama-dora", "llama-qlora")},
    "swin": Case("swin", 16, 112, 10),
    "channels-last": Case("channels-last", 32, 112, 10),
    "batch-norm": Case("batch-norm", 128, 32, 10),
}
PEERS = {
    "class_gradients": ways.by_class_gradients,
    "a backward pass for each class": ways.by_masked_passes,
    "TorchJD autogram": ways.by_autogram,
    "Opacus": ways.by_opacus,
}
# These hold a gradient for each row, and need a package.
_BY_ROW = {ways.by_autogram: "torchjd", ways.by_opacus: "opacus"}
_MOST_BYTES_BY_ROW = 8e9
_WITH_ALL_PEERS = ("bert6", "bert-base", "narrow", "resnet18")


def make_job(case: Case, device: torch.device) -> Job:
    torch.manual_seed(0)
    model, inputs = MODELS[case.model](case.rows, case.length, case.classes)
    # Every class has a row, and the other rows fall at random, so that the classes are uneven.
    extra = torch.randint(case.classes, (case.rows - case.classes,))
    labels = torch.cat([torch.arange(case.classes), extra])[torch.randperm(case.rows)]
    inputs = {name: value.to(device) for name, value in inputs.items()}
    return Job(model.to(device), inputs, labels, labels.to(device))


def with_positions(job: Job) -> Job:
    """autogram and Opacus need a position for every row, where BERT broadcasts one list."""
    if (ids := job.inputs.get("input_ids")) is None:
        return job
    positions = torch.arange(ids.size(1), device=ids.device).repeat(len(ids), 1)
    return job._replace(inputs={**job.inputs, "position_ids": positions})


class _Counter(TorchDispatchMode):
    """Counts the operators that are no views. A kernel of ours counts by its result's `empty`."""

    calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += not (func.is_view or func is torch.ops.aten._unsafe_view.default)
        return func(*args, **kwargs or {})


def operator_calls(step: Step) -> int:
    with _Counter() as counter:
        step()
    return int(counter.calls)


def peak_bytes(step: Step, device: torch.device) -> int:
    """Return the peak of torch's allocator, which unlike the process's size is exact."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
        step()
    events = profiler.profiler.kineto_results.events()
    changes = [
        event.nbytes()
        for event in sorted(events, key=lambda event: event.start_ns())
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    ]
    levels = list(itertools.accumulate(changes, initial=0))
    return int(max(levels) - min(levels))  # the least is reached when .grad has been cleared


def measure(case: Case, rounds: int, with_peers: bool, device: torch.device) -> dict[str, Any]:
    job = make_job(case, device)
    size = sum(parameter.nbytes for parameter in job.model.parameters() if parameter.requires_grad)
    steps: dict[str, Callable[[], Any]] = {"plain": ways.plain(job), "monitor": ways.monitored(job)}
    for name, make in PEERS.items() if with_peers else ():
        if case.model not in _WITH_ALL_PEERS and make is not ways.by_masked_passes:
            continue
        if make not in _BY_ROW:
            steps[name] = make(job)
        elif importlib.util.find_spec(_BY_ROW[make]) is None:
            print(f"{name} is not installed, so it is left out.")
        elif make is ways.by_opacus and case.model == "resnet18":
            print("Opacus refuses BatchNorm, so it is left out.")
        elif size * case.rows < _MOST_BYTES_BY_ROW:
            steps[name] = make(with_positions(job))
    found = {name: {"value": step()} for name, step in steps.items()}
    timings = time_calls(
        steps, device, rounds, seconds_each=10, in_every_round=("plain", "monitor")
    )
    for name, step in steps.items():
        found[name]["milliseconds"] = timings[name]._asdict()
        found[name]["times_plain"] = timings[name].median / timings["plain"].median
        found[name]["operator_calls"] = operator_calls(step)
        found[name]["peak_gradients"] = peak_bytes(step, device) / size
    return {**case._asdict(), "gradient_megabytes": size / 1e6, "ways": found}


def report(cases: dict[str, Any]) -> str:
    rows = [
        (
            title,
            name,
            f"{way['milliseconds']['median']:.1f}",
            f"{way['times_plain']:.2f}",
            way["operator_calls"],
            f"{way['peak_gradients'] - case['ways']['plain']['peak_gradients']:.2f}",
            "" if way["value"] is None else f"{way['value']:.7f}",
        )
        for title, case in cases.items()
        for name, way in case["ways"].items()
    ]
    header = ["case", "way", "ms", "x plain", "calls", "extra gradients of memory", "accordance"]
    return markdown_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=15, help="at least 2")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    path, machine = args.out / f"monitor-{args.device.type}.json", describe_machine(args.device)
    earlier = json.loads(path.read_text()) if path.exists() else {}
    cases = earlier["cases"] if earlier.get("machine") == machine else {}  # so it can run in pieces
    for name in args.cases:
        cases[name] = measure(CASES[name], args.rounds, args.peers, args.device)
        path.write_text(json.dumps({"machine": machine, "cases": cases}, indent=1) + "\n")
    print(report(cases))


if __name__ == "__main__":
    main()
