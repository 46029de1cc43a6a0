"""The ``table`` command."""

import dataclasses
import functools
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from floodingx_ext._cli import flags
from floodingx_ext._runs import Team, choose_device
from floodingx_ext.data import DataSource, Splits, evaluation_rows, load_splits
from floodingx_ext.finetune import SEARCH, TRAINING_METHODS, Settings, settings_for_each
from floodingx_ext.robustness import (
    CSV,
    GAINS,
    LATEX,
    MARKDOWN,
    PAPER_DATASETS,
    PAPER_METHODS,
    PRESETS,
    TWO_RUNS,
    AttackSettings,
    DataPlan,
    Grid,
    ResourcePaths,
    Targets,
    make_targets,
)


def add_arguments(parser: ArgumentParser) -> None:
    output = "the folder for the models and the table (default: runs/table-PRESET)"
    flags.add_flags(parser, "the run", "preset output device", output=output)
    flags.add_flags(parser, "the grid", "datasets methods attacks seeds examples")
    flags.add_flags(parser, "data", f"{flags.SOURCE} column")
    flags.add_reading_flags(parser)
    flags.add_setting_flags(parser, TRAINING_METHODS, without={"seed"})
    flags.add_attack_flags(parser)
    parser.set_defaults(preset="paper")


def run(args: Namespace) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("table does not run under torchrun. Start it once per --device instead.")
    preset, team = PRESETS[args.preset], Team(choose_device(args.device))
    sources = _sources(args)
    runs = {name: _runs(args, name) for name in sources}
    args.query_budget = args.query_budget or preset.query_budget
    names = list(dict.fromkeys(args.attacks or preset.attacks))
    output = args.output or Path("runs", f"table-{args.preset}")

    attacks = [AttackSettings(name, **flags.given(args, AttackSettings)) for name in names]
    grid = Grid(
        output,
        attacks,
        args.examples or preset.examples,
        ResourcePaths(**flags.given(args, ResourcePaths)),
        team,
    )
    load = functools.partial(_load, column=args.column)
    grid.run([DataPlan(n, functools.partial(load, s), runs[n]) for n, s in sources.items()])
    print((output / MARKDOWN).read_text(encoding="utf-8"))
    print(f"The table is in {output}, as {MARKDOWN}, {CSV} and {LATEX}.")
    print(f"{GAINS} compares each method with plain training, example by example.")
    if grid.failures:
        raise ValueError(
            f"{len(grid.failures)} cell(s) failed, and the same command tries them again. "
            f"The first was {grid.failures[0]}"
        )


def _sources(args: Namespace) -> dict[str, DataSource]:
    preset = PRESETS[args.preset]
    sizes = DataSource(
        rows=args.rows or preset.rows,
        validation_rows=args.validation_rows or preset.validation_rows,
    )
    sources = {
        name: dataclasses.replace(sizes, dataset=name, data_dir=args.data_dir)
        for name in args.datasets or (() if args.file else PAPER_DATASETS)
    }
    if args.file:  # with its suffix, so that it never passes for one of the five
        own = {"validation_file": args.validation_file, "options": flags.read_options(args)}
        sources[args.file.name] = dataclasses.replace(sizes, file=args.file, **own)
    elif args.validation_file:
        raise ValueError("--validation-file needs --file.")
    return sources


def _runs(args: Namespace, data: str) -> list[Settings]:
    preset = PRESETS[args.preset]
    given = {**preset.training, **preset.by_dataset.get(data, {}), **flags.given(args, Settings)}
    methods = [SEARCH if name == TWO_RUNS else name for name in args.methods or PAPER_METHODS]
    return [
        dataclasses.replace(settings, seed=seed)
        for settings in settings_for_each(list(dict.fromkeys(methods)), given)
        for seed in dict.fromkeys(args.seeds or [Settings.seed])
    ]


def _load(source: DataSource, column: str | None) -> tuple[Splits, Targets]:
    if source.dataset:
        examples = evaluation_rows(source)
    else:
        examples = load_splits(dataclasses.replace(source, validation_rows=None)).validation
    is_pair = len(examples.texts[0]) == 2
    return load_splits(source), make_targets(examples, source.dataset, column if is_pair else None)
