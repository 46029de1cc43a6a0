"""The ``find-level`` command."""

from argparse import ArgumentParser, Namespace

from floodingx_ext._cli import flags, train
from floodingx_ext.finetune import SEARCH, find_level


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_training_flags(parser, [SEARCH])
    flags.add_flags(parser, "the plots", "class_pairs")


def run(args: Namespace) -> None:
    train.run(args, find_level)
