"""Reads a table's folder back. It is the only record, so a table can be made in pieces."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from floodingx_ext._runs import RESULT, SETTINGS, OutputFolder
from floodingx_ext._utils import header
from floodingx_ext.data import DATASETS
from floodingx_ext.robustness._attack_folder import AttackFolder
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._table.presets import PAPER_DATASETS, TWO_RUNS

MODEL, SEARCH_RUN = "model", "search"
METHOD_TITLES = {
    "plain": "Plain",
    "pgd": "PGD",
    "freelb": "FreeLB",
    "tavat": "TAVAT",
    "infobert": "InfoBERT",
    "flooding": "Flooding",
    "flooding-x": "Flooding-X",
    TWO_RUNS: "Flooding-X, two runs",
}
_MARKER = "table.json"


@dataclasses.dataclass(frozen=True)
class AttackCell:
    records: list[dict[str, Any]]
    description: dict[str, Any]
    warnings: list[str]


@dataclasses.dataclass(frozen=True)
class Run:
    """One model. What is in neither ``attacks`` nor ``failures`` has not finished yet."""

    data: str
    method: str
    seed: int
    description: dict[str, Any] | None
    result: dict[str, Any] | None
    attacks: dict[str, AttackCell]
    failures: dict[str, str]  # by attack, or MODEL

    @property
    def data_title(self) -> str:
        return DATASETS[self.data].title if self.data in DATASETS else self.data

    @property
    def title(self) -> str:
        return f"{self.data_title}, {METHOD_TITLES[self.method]}, seed {self.seed}"

    @property
    def warnings(self) -> list[str]:
        found = dict.fromkeys(text for cell in self.attacks.values() for text in cell.warnings)
        return [f"{self.title}: {text}" for text in found]


def run_folder(table: Path, data: str, method: str, seed: int) -> Path:
    return table / data / f"{method}-seed{seed}"


def failure_file(part: Path) -> Path:
    return part.with_name(f"{part.name}.failed.txt")


def claim(table: Path) -> None:
    """Mark a new folder as a table's, and refuse one that holds something else."""
    if table.is_file() or (any(table.glob("[!.]*")) and not (table / _MARKER).exists()):
        raise ValueError(f"--output {table} is neither empty nor a table's folder. Choose another.")
    table.mkdir(parents=True, exist_ok=True)
    with writing_to(table):
        if (table / _MARKER).exists():
            OutputFolder(table).read_json(_MARKER, "Table", [])
        else:
            OutputFolder(table).write_json(_MARKER, header("Table", 1))


def writing_to(table: Path) -> BaseFileLock:
    """Other processes may be working on other cells."""
    return FileLock(table / ".lock")


def read_runs(table: Path) -> list[Run]:
    """Return them in the paper's order."""
    runs = []
    for folder in table.glob("*/*-seed*"):
        match = re.fullmatch(r"(.+)-seed(\d+)", folder.name)
        if match and match[1] in METHOD_TITLES:
            runs.append(_read_run(folder, match[1], int(match[2])))
    places = {name: place for place, name in enumerate(PAPER_DATASETS)}
    return sorted(
        runs,
        key=lambda run: (
            (places.get(run.data, len(places)), run.data),
            list(METHOD_TITLES).index(run.method),
            run.seed,
        ),
    )


def _read_run(folder: Path, method: str, seed: int) -> Run:
    failures = {
        part: failure_file(folder / part).read_text(encoding="utf-8")
        for part in (MODEL, *ATTACKS)
        if failure_file(folder / part).exists()
    }
    description = result = None
    if (folder / MODEL / RESULT).exists():
        model = OutputFolder(folder / MODEL)
        description = model.read_json(SETTINGS, "RunSettings", ["settings", "data"])
        result = model.read_json(RESULT, "RunResult", ["train_seconds"])
        if method == TWO_RUNS:
            first = OutputFolder(folder / SEARCH_RUN).read_json(RESULT, "RunResult", ["search"])
            result |= {"search": first["search"], "flood_level": first["search"]["level"]}
            result["train_seconds"] += first["train_seconds"]
    attacks = {}
    for name in ATTACKS:
        if result is not None and (folder / name / RESULT).exists():
            attack = AttackFolder(folder / name)
            summary = attack.result()
            records = attack.records()[: summary["examples"]]
            attacks[name] = AttackCell(records, attack.description(), summary["warnings"])
    return Run(folder.parent.name, method, seed, description, result, attacks, failures)
