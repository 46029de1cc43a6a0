"""Reads a grid's folder back. It is the only record, so a grid can be filled in pieces."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from filelock import BaseFileLock, FileLock

from floodingx_ext._runs import OutputFolder
from floodingx_ext._utils import header
from floodingx_ext.data import DATASETS
from floodingx_ext.finetune._train import FIRST_RUN, TWO_RUNS, StoredRun
from floodingx_ext.robustness._attacks.folder import read_model
from floodingx_ext.robustness._attacks.kinds import ATTACKS
from floodingx_ext.robustness._grid.recipes import Recipe
from floodingx_ext.robustness._judging.attacked import AttackedModel

MODEL = "model"
_MARKER = "table.json"


@dataclasses.dataclass(frozen=True)
class Run:
    """A model's place in the grid. An attack that has neither finished nor failed is still due."""

    data: str
    data_title: str
    recipe: Recipe
    seed: int
    model: AttackedModel
    failures: dict[str, str]  # by attack, or MODEL


def failure_file(part: Path) -> Path:
    return part.with_name(f"{part.name}.failed.txt")


def claim(table: Path) -> None:
    """Mark a new folder as a table's, and refuse one that holds something else."""
    marker = table / _MARKER
    if table.is_file() or (any(table.glob("[!.]*")) and not marker.is_file()):
        raise ValueError(f"--output {table} is neither empty nor a table's folder. Choose another.")
    table.mkdir(parents=True, exist_ok=True)
    with writing_to(table):
        if marker.is_file():
            OutputFolder(table).read_json(_MARKER, "Table", [])
        else:
            OutputFolder(table).write_json(_MARKER, header("Table", 1))


def has_separate_search(folder: Path) -> bool:
    """Earlier releases stored two-run Flooding-X as a full search beside a run of ``flooding``."""
    second = StoredRun(folder / MODEL).readable_description()
    is_replaced = second is not None and second["settings"]["method"] == TWO_RUNS
    has_search = StoredRun(folder / FIRST_RUN).is_run()
    return folder.name.startswith(TWO_RUNS) and has_search and not is_replaced


def writing_to(table: Path) -> BaseFileLock:
    """Other processes may be working on other models."""
    return FileLock(table / ".lock")


def read_runs(data_folders: Iterable[Path]) -> list[Run]:
    """Return those of each data set in the paper's order."""
    runs = []
    for data in data_folders:
        found = [(folder, Recipe.of_folder(folder.name)) for folder in data.glob("*-seed*")]
        own = [_read_run(folder, *place) for folder, place in found if place]
        runs += sorted(own, key=lambda run: (run.recipe.order, run.seed))
    return runs


def _read_run(folder: Path, recipe: Recipe, seed: int) -> Run:
    failures = {
        part: failure_file(folder / part).read_text(encoding="utf-8")
        for part in (MODEL, *ATTACKS)
        if failure_file(folder / part).exists()
    }
    data = folder.parent.name
    data_title = DATASETS[data].title if data in DATASETS else data
    title = f"{data_title}, {recipe.title}, seed {seed}"
    model = AttackedModel(title, {})
    if (run := StoredRun(folder / MODEL)).is_finished():
        model = read_model(title, folder, run)
        if has_separate_search(folder):
            first = StoredRun(folder / FIRST_RUN).result()
            model.result.update(search=first["search"], flood_level=first["search"]["level"])
            model.result["train_seconds"] += first["train_seconds"]
    return Run(data, data_title, recipe, seed, model, failures)
