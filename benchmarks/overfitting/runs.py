"""Carries out the study's runs. Each leaves a small result file, and is skipped once it has."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from benchmarks.overfitting.plan import CASES, GRID_CASE, LEVELS, RESULTS, VALIDATION_ROWS, Case
from floodingx_ext import probe_accordance
from floodingx_ext.finetune._loop import train
from floodingx_ext.finetune._methods.flooding import Search
from floodingx_ext.finetune._methods.plain import Event
from floodingx_ext.finetune._run_folder import LOG
from floodingx_ext.finetune._settings import SEARCH
from floodingx_ext.finetune._team import Team

Work = Callable[[Path], dict[str, Any]]


class SearchWithHalfProbe(Search):
    """Also reads accordance on half of the probe's batches, to show whether fewer would do."""

    def finish_step(self, step: int, loss: float) -> list[Event]:
        readings = super().finish_step(step, loss)
        for reading in readings:
            batches = self.draw_batches(self.settings.probe_batches)
            half = batches[: len(batches) // 2]
            probe = probe_accordance(self.classifier.model, self.probe_loss, half)
            reading |= {"half_accordance": probe.accordance, "half_error": probe.standard_error}
        return readings


def _search(case: Case, seed: int, data: Path | None, team: Team, folder: Path) -> dict[str, Any]:
    settings = case.settings(SEARCH, seed, probe_every=case.probe_every, probe_batches=8)
    method = SearchWithHalfProbe if case.is_for_tuning else Search
    train(settings, case.splits(data, seed, VALIDATION_ROWS), folder, team, method_type=method)
    events = map(json.loads, (folder / LOG).read_text().splitlines())
    readings = [event for event in events if event["event"] == "reading"]
    columns = [name for name in readings[0] if name != "event"]
    return {name: [round(reading[name], 5) for reading in readings] for name in columns}


def _flooded(
    seed: int, level: float, data: Path | None, team: Team, folder: Path
) -> dict[str, Any]:
    settings = GRID_CASE.settings("flooding", seed, level=level)
    train(settings, GRID_CASE.splits(data, seed, 2), folder, team)
    return {}


def _work(data: Path | None, team: Team) -> Iterator[tuple[str, Work]]:
    for case in CASES:
        for seed in case.seeds:
            yield f"{case.name}-seed{seed}", functools.partial(_search, case, seed, data, team)
    for seed in GRID_CASE.seeds:
        for level in LEVELS:
            yield f"grid-{level}-seed{seed}", functools.partial(_flooded, seed, level, data, team)


def run_missing(data: Path | None, folder: Path, device: torch.device) -> None:
    """Several processes may run this at once: each takes the runs that no other has."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, work in _work(data, Team(device)):
        try:
            with FileLock(folder / f"{name}.lock", timeout=0):
                if not (path := RESULTS / f"{name}.json").exists():
                    print(name, flush=True)
                    result = work(folder / name)
                    if result:
                        path.write_text(json.dumps(result) + "\n")
        except Timeout:
            continue
