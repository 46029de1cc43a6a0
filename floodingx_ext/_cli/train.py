"""The ``train`` command."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from floodingx_ext._cli import flags
from floodingx_ext.finetune import TRAINING_METHODS, TrainResult, train


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_flags(parser, "the method", "method")
    flags.add_training_flags(parser, TRAINING_METHODS)


def run(args: Namespace, function: Callable[..., TrainResult] = train) -> None:
    data, keywords = flags.data_and_keywords(args)
    result = function(data, **keywords)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or os.environ.get("RANK") == "0":
        print(result)
