"""The ``compare`` command."""

from argparse import ArgumentParser, Namespace

from floodingx_ext._cli import flags
from floodingx_ext._cli.help import FILE_KINDS
from floodingx_ext.finetune import TRAINING_METHODS, TWO_RUNS
from floodingx_ext.robustness import DEFAULT_ATTACKS, compare


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="TRAINED_MODEL",
        help="two or more trained classifiers, each to be judged against the first (default: "
        "train the models on the data, starting from --model)",
    )
    flags.add_flags(
        parser,
        "the comparison",
        "methods seeds attacks examples output overwrite device",
        methods=f"the methods to compare with plain training (default: {TWO_RUNS})",
        attacks="the attacks to run, each guided once by probabilities and once by the logit "
        f"margin (default: {' '.join(DEFAULT_ATTACKS)})",
        output="the folder for the models, the attacks and the report (default: runs/DATA-compare)",
        overwrite="discard this comparison's models and attacks in --output and start again",
    )
    flags.add_flags(
        parser,
        "data",
        f"dataset {flags.SOURCE} validation_share split_seed column label_map",
        file=f"{FILE_KINDS} to train on or, for trained models, to attack",
    )
    flags.add_reading_flags(parser)
    flags.add_setting_flags(parser, TRAINING_METHODS, without={"seed"}, are_equal=True)
    flags.add_attack_flags(parser)


def run(args: Namespace) -> None:
    data, keywords = flags.data_and_keywords(args)
    print(compare(data, **keywords | {"models": args.models or None}))
