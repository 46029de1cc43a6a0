"""The ``attack`` command."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from floodingx_ext.finetune._commands import flag_types as types
from floodingx_ext.finetune._commands.flags import add_reading_flags, given, read_options
from floodingx_ext.finetune._commands.inspect import summary
from floodingx_ext.finetune._data.named import DATASETS
from floodingx_ext.finetune._data.splits import DataSource
from floodingx_ext.finetune._team import choose_device
from floodingx_ext.robustness import _targets
from floodingx_ext.robustness._attacks import ATTACKS, AttackSettings, ResourcePaths
from floodingx_ext.robustness._commands.flags import add_attack_flags, require_textattack


def _label_pair(text: str) -> tuple[str, str]:
    label, _, output = text.rpartition("=")
    if not (label and output):
        raise ArgumentTypeError(f"must be LABEL=CLASS, such as neg=NEGATIVE or neg=0, not {text!r}")
    return label, output


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder from train, or any saved classifier")
    add(
        "--attack",
        nargs="+",
        action="extend",
        dest="attacks",
        required=True,
        type=str.lower,
        choices=ATTACKS,
        help="the paper's three, then the substitute for each",
    )
    add("--examples", type=types.whole(1), default=200, metavar="N", help="drawn at random (200)")
    add("--seed", type=types.whole(0), metavar="N", help="for the sample and random edits (0)")
    add(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="a folder per attack goes here (runs/MODEL-attacks)",
    )
    add("--overwrite", action="store_true", help="discard these attacks there and start again")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add = parser.add_argument_group("data (default: the rows that train held out)").add_argument
    add("--file", type=Path, help="CSV, TSV, JSON lines or Parquet")
    add("--dataset", type=str.lower, choices=DATASETS, help="its development or test split")
    add("--data-dir", type=Path, metavar="FOLDER", help="the standard files of --dataset")
    add("--column", help="the text of a pair to attack: its name, 1 or 2 (default: 2)")
    add("--label-map", nargs="+", action="extend", type=_label_pair, metavar="LABEL=CLASS")
    add_reading_flags(parser)
    add_attack_flags(parser)


def run(args: Namespace) -> None:
    require_textattack()
    device = choose_device(args.device)
    if args.file or args.dataset or args.data_dir:
        source = DataSource(args.dataset, args.data_dir, args.file, options=read_options(args))
        examples = _targets.evaluation_rows(source)
    else:
        examples = _targets.validation_rows_of_run(Path(args.model))
    targets = _targets.make_targets(examples, args.dataset, args.column, dict(args.label_map or ()))
    print(summary(examples, f"To attack, from {examples.source}"), file=sys.stderr)
    print(f"  Edits go to column {targets.column_name!r}.", file=sys.stderr)

    from floodingx_ext.robustness._victim import Victim, output_indices

    victim = Victim(args.model, device)
    output_indices(examples, victim, targets.label_map, targets.usual_order)

    from floodingx_ext.robustness._attack_folder import PAGE
    from floodingx_ext.robustness._campaign import Campaign
    from floodingx_ext.robustness._report import headline
    from floodingx_ext.robustness._resources import Resources

    attacks = list(dict.fromkeys(args.attacks))
    resources = Resources(attacks, ResourcePaths(**given(args, ResourcePaths)), device)
    output = args.output or Path("runs", f"{Path(args.model).resolve().name}-attacks")
    for attack in attacks:
        settings = AttackSettings(attack, **given(args, AttackSettings))
        campaign = Campaign(victim, targets, settings, resources)
        result = campaign.run(args.examples, output / attack, args.overwrite)
        print(
            "\n  ".join([*headline(attack, result), f"Every text is in {output / attack / PAGE}."])
        )
