"""The ``table`` command."""

import dataclasses
import functools
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from floodingx_ext.finetune._commands import flag_types as types
from floodingx_ext.finetune._commands import flags
from floodingx_ext.finetune._data.named import DATASETS
from floodingx_ext.finetune._data.splits import DataSource, Splits, load_splits
from floodingx_ext.finetune._settings import SEARCH, TRAINING_METHODS, Settings, settings_for_each
from floodingx_ext.finetune._team import Team, choose_device
from floodingx_ext.robustness._attacks import ATTACKS, AttackSettings, ResourcePaths
from floodingx_ext.robustness._commands.flags import add_attack_flags, require_textattack
from floodingx_ext.robustness._presets import PAPER_DATASETS, PAPER_METHODS, PRESETS, TWO_RUNS
from floodingx_ext.robustness._targets import Targets, evaluation_rows, make_targets


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--preset", choices=PRESETS, default="paper", help="sets what is not given (default: paper)"
    )
    add("--output", type=Path, metavar="FOLDER", help="default: runs/table-PRESET")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    group = parser.add_argument_group("the grid")
    several = functools.partial(group.add_argument, nargs="+", action="extend", type=str.lower)
    several("--datasets", choices=DATASETS, help="default: all five, unless --file is given")
    several("--methods", choices=[*TRAINING_METHODS, TWO_RUNS], help="default: the paper's six")
    several("--attacks", choices=ATTACKS, help="the paper's three, then the substitute for each")
    several("--seeds", type=types.whole(0), metavar="N", help="of training (default: 42)")
    group.add_argument("--examples", type=types.whole(1), metavar="N", help="an attack")
    add = parser.add_argument_group("data").add_argument
    add("--data-dir", type=Path, metavar="FOLDER", help="holds a folder for each data set")
    add("--file", type=Path, help="a data set of your own, attacked on its validation rows")
    add("--validation-file", type=Path, metavar="FILE", help="for --file (default: a tenth of it)")
    add("--rows", type=types.whole(2), metavar="N", help="train on a stratified sample")
    add("--validation-rows", type=types.whole(1), metavar="N", help="validate on one")
    add("--column", choices=("1", "2"), help="the text of a pair to attack (default: 2)")
    flags.add_reading_flags(parser)
    flags.add_setting_flags(parser, TRAINING_METHODS, without={"seed"})
    add_attack_flags(parser)


def run(args: Namespace) -> None:
    require_textattack()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("table does not run under torchrun. Start it once per --device instead.")
    preset, team = PRESETS[args.preset], Team(choose_device(args.device))
    sources = _sources(args)
    runs = {name: _runs(args, name) for name in sources}
    args.query_budget = args.query_budget or preset.query_budget
    names = list(dict.fromkeys(args.attacks or preset.attacks))
    output = args.output or Path("runs", f"table-{args.preset}")

    from floodingx_ext.robustness._grid import DataPlan, Grid
    from floodingx_ext.robustness._resources import Resources
    from floodingx_ext.robustness._table import claim
    from floodingx_ext.robustness._table_files import CSV, GAINS, LATEX, MARKDOWN

    resources = Resources(names, ResourcePaths(**flags.given(args, ResourcePaths)), team.device)
    claim(output)
    attacks = [AttackSettings(name, **flags.given(args, AttackSettings)) for name in names]
    grid = Grid(output, attacks, args.examples or preset.examples, resources, team)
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
