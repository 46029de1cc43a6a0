"""``table``: the grid of ``compare``, for each of several data sets."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from floodingx_ext._options import Parsed, Signature, one_of, option, options_of
from floodingx_ext._runs import PlaceKeywords, RunOptions, as_a_guest
from floodingx_ext.data import DATASETS, DataSource, ReadKeywords, ReadOptions, SampleKeywords
from floodingx_ext.robustness._attacks.kinds import ResourcePaths
from floodingx_ext.robustness._grid import MODEL, DataPlan, Grid, claim, one_process
from floodingx_ext.robustness._options import (
    AUTO,
    GRID_SECTIONS,
    AttackPlan,
    GridKeywords,
    Names,
    TrainingPlan,
    usable_attacks,
)
from floodingx_ext.robustness._table.files import CSV, GAINS, LATEX, MARKDOWN, write_tables
from floodingx_ext.robustness._table.presets import PAPER_DATASETS, PRESETS


@dataclasses.dataclass(frozen=True)
class _TableOptions:
    preset: str = option(
        one_of(PRESETS), "paper", help="A set of defaults that overrides those of the other flags."
    )
    datasets: tuple[str, ...] = option(
        one_of(DATASETS),
        (),
        help="The paper's data sets to use (default: all five, or none if --file is given).",
    )


class _TableKeywords(GridKeywords, ReadKeywords, SampleKeywords, PlaceKeywords, total=False):
    preset: str | None
    datasets: Names
    data_dir: Path | None


TABLE = Signature("table", _TableKeywords, {"the table": _TableOptions, **GRID_SECTIONS})


def table_plans(
    parsed: Parsed, output: Path, file: Path | None = None, validation: Path | None = None
) -> list[DataPlan]:
    table = parsed.make(_TableOptions)
    preset = PRESETS[table.preset]
    if AUTO in parsed.make(TrainingPlan).levels:
        raise ValueError(f"table takes --levels as numbers. compare --levels {AUTO} finds a range.")
    if validation and not file:
        raise ValueError("--validation-file needs --file.")
    plans = []
    for name in dict.fromkeys(table.datasets or (() if file else PAPER_DATASETS)):
        own = parsed.without(options_of(ReadOptions)).with_defaults(
            preset.for_data(name) | {"dataset": name}
        )
        plans.append(
            DataPlan(DataSource.of(None, None, own), own, output, by_method=preset.by_method)
        )
    if file:
        own = parsed.without(["data_dir"]).with_defaults(preset.options)
        source = DataSource.of(file, validation, own)
        plans.append(DataPlan(source, own, output, by_method=preset.by_method))
    return plans


def make_table(
    file: Path | None = None, validation_file: Path | None = None, **options: Any
) -> None:
    """All data is read first, so that a missing file shows at once."""
    parsed = TABLE.parse(options)
    run, name = parsed.make(RunOptions), parsed.make(_TableOptions).preset
    output = run.output or Path("runs", f"table-{name}")
    processes, plans = one_process("table", run), table_plans(parsed, output, file, validation_file)
    runs, first = [plan.runs() for plan in plans], plans[0].parsed  # a bad flag fails no cell
    usable_attacks("table", first.make(AttackPlan).attacks, are_given=True)
    with as_a_guest(processes.device):
        rewrite = functools.partial(write_tables, output)
        grid = Grid(plans[0].attacks, first.make(ResourcePaths), processes, after_each_task=rewrite)
        claim(output)
        models = []
        for plan, own in zip(plans, runs, strict=True):
            try:
                models += plan.models()
            except (ValueError, OSError) as error:
                for recipe, seed in own:
                    grid.fail(plan.folder(recipe, seed) / MODEL, error)
        grid.fill(models, first.make(AttackPlan).examples)
    rewrite()
    print((output / MARKDOWN).read_text(encoding="utf-8"))
    print(f"The table is in {output}, as {MARKDOWN}, {CSV} and {LATEX}.")
    print(f"{GAINS} compares each method with plain training, example by example.")
    if grid.failures:
        raise ValueError(
            f"{len(grid.failures)} run(s) or attack(s) failed, and the same command tries them "
            f"again. The first was {grid.failures[0]}"
        )
