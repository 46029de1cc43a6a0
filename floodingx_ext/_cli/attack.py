"""The ``attack`` command."""

from argparse import ArgumentParser, Namespace

from floodingx_ext._cli import flags
from floodingx_ext._cli.help import FILE_KINDS
from floodingx_ext.robustness import attack


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="the classifier to attack: a folder from train, a saved model or LoRA adapter, "
        "or a name on the hub",
    )
    flags.add_flags(
        parser,
        "the attack",
        "attack examples seed output overwrite device",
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


def run(args: Namespace) -> None:
    data, keywords = flags.data_and_keywords(args)
    print(attack(data=data, **keywords))
