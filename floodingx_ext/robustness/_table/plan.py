"""From the options of ``table`` and ``compare`` to the models that they train."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from floodingx_ext._runs import Team, choose_device
from floodingx_ext.data import DATASETS, DataSource, evaluation_rows, load_splits
from floodingx_ext.finetune import READING, Settings, fields_in, settings_for_each
from floodingx_ext.robustness._attacks import ResourcePaths
from floodingx_ext.robustness._options import attack_settings
from floodingx_ext.robustness._table.files import write_tables
from floodingx_ext.robustness._table.folder import MODEL, claim, presets_version, run_folder
from floodingx_ext.robustness._table.grid import Entry, Grid
from floodingx_ext.robustness._table.presets import PAPER_DATASETS, PRESETS_BY_VERSION, Preset
from floodingx_ext.robustness._targets import make_targets


@dataclasses.dataclass(frozen=True)
class DataPlan:
    """The runs on one data set. ``options`` holds the given ones over those of the preset."""

    source: DataSource
    runs: list[Settings]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, data: Any, validation: Any, given: Mapping[str, Any], preset: Preset) -> "DataPlan":
        options = preset.for_data(given.get("dataset") or "") | dict(given)
        methods = list(dict.fromkeys(options["methods"]))
        if "flooding" not in methods and "level" not in given:
            options.pop("level", None)
        runs = [
            dataclasses.replace(settings, **own, seed=seed)
            for settings in settings_for_each(methods, fields_in(options, Settings))
            for own in [_without(preset.by_method.get(settings.method, {}), given)]
            for seed in dict.fromkeys(options.get("seeds") or [Settings.seed])
        ]
        return cls(DataSource.of(data, validation, options), runs, options)

    def folder(self, output: Path, run: Settings) -> Path:
        # A file keeps its suffix, so that it never passes for one of the paper's data sets.
        file = self.source.file
        name = self.source.dataset or (file.name if isinstance(file, Path) else self.source.name)
        return run_folder(output, name, run.method, run.seed)

    def entries(self, output: Path) -> list[Entry]:
        """Read the data."""
        source, column = self.source, self.options.get("column")
        if source.dataset and not source.file and not source.validation_file:
            examples = evaluation_rows(source)
            is_validation = DATASETS[source.dataset].has_validation or source.validates_on_test
            validation = examples if is_validation else None  # or the file would be read twice
            splits = load_splits(dataclasses.replace(source, validation_file=validation))
        else:  # all validation rows may be attacked, however few of them training looks at
            splits = load_splits(dataclasses.replace(source, validation_rows=None))
            examples, splits = splits.validation, splits.validated_on(source.validation_rows)
        is_pair = len(examples.texts[0]) == 2
        targets = make_targets(examples, source.dataset, column if is_pair else None)
        attacks = attack_settings(self.options["attacks"], self.options)
        return [Entry(self.folder(output, r), targets, attacks, (r, splits)) for r in self.runs]


def _without(options: Mapping[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def one_process(command: str, given: Mapping[str, Any]) -> Team:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(
            f"{command} does not run under torchrun. Start it once per --device instead."
        )
    return Team(choose_device(given.get("device")))


def table_plans(given: Mapping[str, Any], output: Path) -> list[DataPlan]:
    preset = PRESETS_BY_VERSION[presets_version(output)][given["preset"]]
    file, validation = given.get("file"), given.get("validation_file")
    if validation and not file:
        raise ValueError("--validation-file needs --file.")
    named = _without(given, READING)
    plans = [
        DataPlan.of(None, None, named | {"dataset": name}, preset)
        for name in dict.fromkeys(given.get("datasets") or (() if file else PAPER_DATASETS))
    ]
    if file:
        plans.append(DataPlan.of(file, validation, _without(given, ["data_dir"]), preset))
    return plans


def make_table(given: Mapping[str, Any], output: Path) -> list[str]:
    """Return the failures. All data is read first, so that a missing file shows at once."""
    team, plans = one_process("table", given), table_plans(given, output)
    options = plans[0].options
    grid = Grid(
        attack_settings(options["attacks"], options),
        ResourcePaths(**fields_in(options, ResourcePaths)),
        team,
        after_each_cell=functools.partial(write_tables, output),
    )
    claim(output)
    entries = []
    for plan in plans:
        try:
            entries += plan.entries(output)
        except (ValueError, OSError) as error:
            for run in plan.runs:
                grid.fail(plan.folder(output, run) / MODEL, error)
    grid.fill(entries, options["examples"])
    write_tables(output)
    return grid.failures
