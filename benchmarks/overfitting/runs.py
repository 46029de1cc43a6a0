"""Carries out the study's runs. Each leaves a small result file, and is skipped once it has."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from benchmarks.overfitting import plan
from benchmarks.overfitting.plan import GRID_CASE, Case
from floodingx_ext import probe_accordance
from floodingx_ext._runs.processes import Processes
from floodingx_ext.finetune._train import SEARCH
from floodingx_ext.finetune._train.methods.ascent import SAMPLE, direction
from floodingx_ext.finetune._train.methods.flooding import Search
from floodingx_ext.finetune._train.methods.plain import Event
from floodingx_ext.finetune._train.runs import make_job, run_training
from floodingx_ext.finetune._train.stored_run import LOG

Result = dict[str, Any]


class SearchWithHalfProbe(Search):
    """Also reads accordance on half of the probe's batches, to show whether fewer would do."""

    def finish_step(self, step: int, loss: float) -> list[Event]:
        readings = super().finish_step(step, loss)
        for reading in readings:
            half = self.prober.batches[: len(self.prober.batches) // 2]
            probe = probe_accordance(self.prober.model, self.prober.loss_fn, half)
            reading |= {"half_accordance": probe.accordance, "half_error": probe.standard_error}
        return readings


@dataclasses.dataclass(frozen=True)
class Study:
    data: Path | None
    work: Path  # for the models
    results: Path
    processes: Processes

    def run_missing(self) -> None:
        """Several processes may run this at once: each takes the runs that no other has."""
        self.work.mkdir(parents=True, exist_ok=True)
        self.results.mkdir(parents=True, exist_ok=True)
        for name, run in self._runs():
            try:
                with FileLock(self.work / f"{name}.lock", timeout=0):
                    if not (path := self.results / f"{name}.json").exists():
                        print(name, flush=True)
                        path.write_text(json.dumps(run(self.work / name)) + "\n")
            except Timeout:
                continue

    def _runs(self) -> Iterator[tuple[str, Callable[[Path], Result]]]:
        for case in plan.CASES:
            for seed in case.seeds:
                yield f"{case.name}-seed{seed}", functools.partial(self._search, case, seed)
        for seed in GRID_CASE.seeds:
            yield f"grid-0-seed{seed}", functools.partial(self._unflooded, seed)
            for level in plan.LEVELS:
                run = functools.partial(self._flooded, "flooding", seed, level=level)
                yield f"grid-{level}-seed{seed}", run

    def _search(self, case: Case, seed: int, folder: Path) -> Result:
        settings = case.settings(SEARCH, seed, probe_every=case.probe_every, probe_batches=8)
        splits = case.splits(self.data, seed, plan.VALIDATION_ROWS)
        method = SearchWithHalfProbe if case.is_for_tuning else Search
        run_training(settings, splits, folder, self.processes, method_type=method)
        events = map(json.loads, (folder / LOG).read_text().splitlines())
        readings = [event for event in events if event["event"] == "reading"]
        columns = [name for name in readings[0] if name != "event"]
        return {name: [round(reading[name], 5) for reading in readings] for name in columns}

    def _unflooded(self, seed: int, folder: Path) -> Result:
        searched = self.work / f"{GRID_CASE.name}-seed{seed}"  # a search trains as plain does
        if (searched / "result.json").exists():
            return {"level": None, **self._scores(searched, seed)}
        return self._flooded("plain", seed, folder)

    def _flooded(self, method: str, seed: int, folder: Path, **options: Any) -> Result:
        splits = GRID_CASE.splits(self.data, seed, validation_rows=2)
        result = run_training(
            GRID_CASE.settings(method, seed, **options), splits, folder, self.processes
        )
        return {"level": result.get("flood_level"), **self._scores(folder, seed)}

    def _scores(self, model: Path, seed: int) -> Result:
        """Score on all validation rows: as they are, and after one step up their gradient."""
        settings = dataclasses.replace(GRID_CASE.settings("plain", seed), model=str(model))
        job = make_job(settings, GRID_CASE.splits(self.data, seed, None), self.processes)
        classifier, examples = job.classifier, job.splits.validation
        classifier.model.eval().requires_grad_(False)
        rows = sorted(range(len(examples)), key=lambda row: len(examples.texts[row][0]))
        sums = torch.zeros(3)
        for start in range(0, len(rows), 16):
            batch = classifier.encode(examples, rows[start : start + 16])
            labels, width = batch["labels"], classifier.word_embeddings.shape[1]
            delta = torch.zeros(*batch["input_ids"].shape, width, device=labels.device)
            logits = classifier.forward(batch, delta.requires_grad_()).logits
            loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            step = plan.PERTURBATION * direction(torch.autograd.grad(loss, delta)[0], SAMPLE)
            is_right = logits.argmax(1) == labels
            stays_right = is_right & (classifier.forward(batch, step).logits.argmax(1) == labels)
            sums += torch.tensor([loss.item(), is_right.sum(), stays_right.sum()])
        names = ("validation_loss", "accuracy", "perturbed_accuracy")
        return {name: round(s / len(rows), 5) for name, s in zip(names, sums.tolist(), strict=True)}
