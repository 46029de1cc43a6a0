"""Reads a table's folder back. It is the only record, so a table can be made in pieces."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from floodingx_ext._runs import RESULT, OutputFolder
from floodingx_ext._utils import header
from floodingx_ext.data import DATASETS
from floodingx_ext.finetune import FIRST_RUN, TWO_RUNS, StoredRun
from floodingx_ext.robustness._attack_folder import AttackFolder
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._table.flaws import never_flooded
from floodingx_ext.robustness._table.presets import PAPER_DATASETS, PRESETS_BY_VERSION

MODEL = "model"
METHOD_TITLES = {
    "plain": "Plain",
    "label-smoothing": "Label smoothing",
    "pgd": "PGD",
    "freelb": "FreeLB",
    "tavat": "TAVAT",
    "infobert": "InfoBERT",
    "flooding": "Flooding",
    "flooding-x": "Flooding-X",
    TWO_RUNS: "Flooding-X, two runs",
}
_MARKER = "table.json"
_LATEST = max(PRESETS_BY_VERSION)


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
    flaws: list[str]  # reasons why its figures say nothing about its method

    @property
    def data_title(self) -> str:
        return DATASETS[self.data].title if self.data in DATASETS else self.data

    @property
    def title(self) -> str:
        return f"{self.data_title}, {METHOD_TITLES[self.method]}, seed {self.seed}"

    @property
    def warnings(self) -> list[str]:
        return [f"{self.title}: {text}" for text in self.flaws]


def has_same_conditions(cell: AttackCell, other: AttackCell) -> bool:
    """Pieces of a table may have been run on other rows, or with another query budget."""
    ours, theirs = cell.description, other.description
    same_rows: bool = ours["sha256"]["rows"] == theirs["sha256"]["rows"]
    return same_rows and ours["settings"] == theirs["settings"]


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
            OutputFolder(table).write_json(_MARKER, header("Table", 1) | {"presets": _LATEST})


def presets_version(table: Path) -> int:
    if not (table / _MARKER).is_file():
        return _LATEST
    version: int = OutputFolder(table).read_json(_MARKER, "Table", []).get("presets", 1)
    if version not in PRESETS_BY_VERSION:
        raise ValueError(f"{table} was begun by a later release. Upgrade floodingx_ext.")
    return version


def has_separate_search(folder: Path) -> bool:
    """Tables of earlier releases hold two runs as a full search beside a run of ``flooding``."""
    return StoredRun(folder / FIRST_RUN).is_run()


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
    attacks: dict[str, AttackCell] = {}
    flaws: list[str] = []
    if (model := StoredRun(folder / MODEL)).is_finished():
        description, result = model.description(), model.result()
        if has_separate_search(folder):
            first = StoredRun(folder / FIRST_RUN).result()
            result |= {"search": first["search"], "flood_level": first["search"]["level"]}
            result["train_seconds"] += first["train_seconds"]
        attacks = read_attacks(folder)
        flaws = never_flooded(model) + attack_warnings(attacks)
    return Run(folder.parent.name, method, seed, description, result, attacks, failures, flaws)


def read_attacks(folder: Path) -> dict[str, AttackCell]:
    attacks = {}
    for name in ATTACKS:
        if (folder / name / RESULT).exists():
            attack = AttackFolder(folder / name)
            summary = attack.result()
            records = attack.records()[: summary["examples"]]
            attacks[name] = AttackCell(records, attack.description(), summary["warnings"])
    return attacks


def attack_warnings(attacks: dict[str, AttackCell]) -> list[str]:
    return list(dict.fromkeys(text for cell in attacks.values() for text in cell.warnings))
