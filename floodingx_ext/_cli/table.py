"""The ``table`` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from floodingx_ext._cli import flags
from floodingx_ext._cli.help import ATTACK_KINDS
from floodingx_ext.finetune import TRAINING_METHODS
from floodingx_ext.robustness import CSV, GAINS, LATEX, MARKDOWN, make_table, require_textattack


def add_arguments(parser: ArgumentParser) -> None:
    output = "the folder for the models and the table (default: runs/table-PRESET)"
    flags.add_flags(parser, "the run", "preset output device", output=output)
    flags.add_flags(
        parser,
        "the grid",
        "datasets methods attacks seeds examples",
        attacks=f"the attacks to run (default: the preset's). {ATTACK_KINDS}",
        examples="number of examples to attack, per model and attack (default: the preset's)",
    )
    flags.add_flags(parser, "data", f"{flags.SOURCE} column")
    flags.add_reading_flags(parser)
    flags.add_setting_flags(parser, TRAINING_METHODS, without={"seed"})
    flags.add_attack_flags(parser)
    parser.set_defaults(preset="paper")


def run(args: Namespace) -> None:
    require_textattack("table")
    output = args.output or Path("runs", f"table-{args.preset}")
    failures = make_table(flags.given(args), output)
    print((output / MARKDOWN).read_text(encoding="utf-8"))
    print(f"The table is in {output}, as {MARKDOWN}, {CSV} and {LATEX}.")
    print(f"{GAINS} compares each method with plain training, example by example.")
    if failures:
        raise ValueError(
            f"{len(failures)} cell(s) failed, and the same command tries them again. "
            f"The first was {failures[0]}"
        )
