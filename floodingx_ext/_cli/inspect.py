"""The ``inspect`` command."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from floodingx_ext._cli import flags
from floodingx_ext._cli.help import FILE_KINDS
from floodingx_ext.data import ReadOptions, check_several_classes, read_examples, shown


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help=FILE_KINDS)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    flags.add_reading_flags(parser)


def run(args: Namespace) -> None:
    examples = read_examples(args.file, ReadOptions.of(flags.given(args)))
    check_several_classes(examples)
    if args.json:
        print(json.dumps(examples.describe(), indent=2))
        return
    print(examples.summary(examples.source, most_labels=None))
    print(f"  first row: {', '.join(map(shown, (*examples.texts[0], examples.labels[0])))}")
