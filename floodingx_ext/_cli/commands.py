"""The commands. Each adds its flags to a parser, and returns the function that carries it out.

They import what they need only then, since another command's extra need not be installed.
"""

import contextlib
import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch

from floodingx_ext._accordance import native, why_no_kernel
from floodingx_ext._cli.flags import add_flags
from floodingx_ext._options import Signature, options_of

Run: TypeAlias = Callable[..., int | None]  # takes the given flags, and may return an exit status

_FILES = ("file", "validation_file")
_CHECK_FAILED = 3  # an error gives 1, and a bad flag 2


def _call(function: Callable[..., Any], file: Path | None = None, **options: Any) -> Any:
    if "validation_file" in options:
        options["validation"] = options.pop("validation_file")
    return function(data=file, **options)


def _printing(function: Callable[..., object]) -> Run:
    def run(**options: Any) -> None:
        result = _call(function, **options)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or os.environ.get("RANK") == "0":
            print(result)

    return run


def _add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", dest="as_json", help="print the result as one JSON object"
    )


def _checking(parser: ArgumentParser, function: Callable[..., Any]) -> Run:
    _add_json_flag(parser)

    def run(as_json: bool, **options: Any) -> int:
        with contextlib.redirect_stdout(sys.stderr):  # so that no library's print spoils the JSON
            result = _call(function, **options)
        print(json.dumps(result.as_json(), indent=2) if as_json else result)
        for failure in result.failures:
            print(f"Check failed: {failure}", file=sys.stderr)
        return 0 if result.passed else _CHECK_FAILED

    return run


def train(parser: ArgumentParser) -> Run:
    from floodingx_ext.finetune import _train

    add_flags(parser, _train.TRAIN, _FILES)
    return _printing(_train.train)


def find_level(parser: ArgumentParser) -> Run:
    from floodingx_ext.finetune import _train

    add_flags(parser, _train.FIND_LEVEL, _FILES)
    return _printing(_train.find_level)


def attack(parser: ArgumentParser) -> Run:
    from floodingx_ext import robustness

    parser.add_argument(
        "model",
        help="the classifier to attack: a folder from train, a saved model or LoRA adapter, or a "
        "name on the hub. By default, it is attacked on the rows that train held out",
    )
    add_flags(parser, robustness.ATTACK, ["file"])
    return _checking(parser, robustness.attack)


def compare(parser: ArgumentParser) -> Run:
    from floodingx_ext import robustness

    parser.add_argument(
        "models",
        nargs="*",
        metavar="TRAINED_MODEL",
        help="two or more trained classifiers, each to be judged against the first (default: "
        "train the models on the data, starting from --model)",
    )
    add_flags(parser, robustness.COMPARE, _FILES)
    return _checking(parser, robustness.compare)


def table(parser: ArgumentParser) -> Run:
    from floodingx_ext import robustness

    add_flags(parser, robustness.TABLE, _FILES)
    return robustness.make_table


def inspect(parser: ArgumentParser) -> Run:
    from floodingx_ext import data

    signature = Signature("inspect", data.ReadKeywords, data.DATA_SECTIONS)
    parser.add_argument("file", type=Path, help=options_of(data.DataSource)["file"].help)
    _add_json_flag(parser)
    add_flags(parser, signature)

    def run(file: Path, as_json: bool, **options: Any) -> None:
        examples = data.read_examples(file, signature.parse(options).make(data.ReadOptions))
        data.check_several_classes(examples)
        if as_json:
            return print(json.dumps(examples.describe(), indent=2))
        print(examples.summary(examples.source, most_labels=None))
        print(
            f"  first row: {', '.join(map(data.shown, (*examples.texts[0], examples.labels[0])))}"
        )

    return run


def info(_: ArgumentParser) -> Run:
    def path(device: torch.device) -> str:
        if device.type == "mps":
            return f"copied to the CPU, then {path(torch.device('cpu'))}"
        if cause := why_no_kernel(device):
            return f"plain torch ({cause})"
        return f"{native.instruction_set()} kernel" if device.type == "cpu" else "CUDA kernel"

    def run() -> None:
        print(f"module: {native.__file__}")
        print(f"torch: {torch.__version__}")
        print(f"CPU kernels that run here: {', '.join(native.instruction_sets())}")
        print(f"CUDA kernel: {native.CUDA_BUILD or 'not built'}")
        print(f"cpu ({torch.get_num_threads()} threads): {path(torch.device('cpu'))}")
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            for index in range(torch.accelerator.device_count()):
                device = torch.device(accelerator.type, index)
                name = torch.cuda.get_device_name(index) if device.type == "cuda" else "accelerator"
                print(f"{device} ({name}): {path(device)}")

    return run
