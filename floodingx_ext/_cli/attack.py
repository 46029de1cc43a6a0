"""The ``attack`` command."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from floodingx_ext._cli import flags
from floodingx_ext._cli.help import FILE_KINDS
from floodingx_ext._runs import choose_device
from floodingx_ext.data import DataSource, evaluation_rows
from floodingx_ext.robustness import (
    AttackSettings,
    ResourcePaths,
    make_targets,
    run_attacks,
    validation_rows_of_run,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a folder from train, or any saved classifier, to attack")
    flags.add_flags(
        parser,
        "the attack",
        "attack examples seed output overwrite device",
        examples="number of examples to attack, drawn at random (default: 200)",
        seed="random seed for the sample of examples and for random edits (default: 0)",
        output="where to put each attack's folder of results (default: runs/MODEL-attacks)",
        overwrite="discard these attacks' results in --output and start again",
    )
    flags.add_flags(
        parser,
        "data (default: the rows that train held out)",
        "file dataset data_dir column label_map",
        file=f"{FILE_KINDS} to attack",
        dataset="attack the development or test rows of one of the paper's data sets",
    )
    flags.add_reading_flags(parser)
    flags.add_attack_flags(parser)
    parser.set_defaults(examples=200)


def run(args: Namespace) -> None:
    device = choose_device(args.device)
    if args.file or args.dataset or args.data_dir:
        source = DataSource(
            args.dataset, args.data_dir, args.file, options=flags.read_options(args)
        )
        examples = evaluation_rows(source)
    else:
        examples = validation_rows_of_run(Path(args.model))
    targets = make_targets(examples, args.dataset, args.column, dict(args.label_map or ()))
    print(examples.summary(f"To attack, from {examples.source}"), file=sys.stderr)
    print(f"  Edits go to column {targets.column_name!r}.", file=sys.stderr)

    limits = flags.given(args, AttackSettings)
    attacks = [AttackSettings(**limits | {"attack": name}) for name in dict.fromkeys(args.attack)]
    paths = ResourcePaths(**flags.given(args, ResourcePaths))
    output = args.output or Path("runs", f"{Path(args.model).resolve().name}-attacks")
    options = {"examples": args.examples, "output": output, "overwrite": args.overwrite}
    for summary in run_attacks(args.model, targets, attacks, paths, device, **options):
        print(summary)
