"""The ``inspect`` command."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from floodingx_ext.finetune._commands import flags
from floodingx_ext.finetune._data.examples import Examples, check_several_classes, read_examples
from floodingx_ext.finetune._data.table import shown


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="CSV, TSV, JSON lines or Parquet")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags.add_reading_flags(parser)


def run(args: Namespace) -> None:
    examples = read_examples(args.file, flags.read_options(args))
    check_several_classes(examples)
    if args.json:
        print(json.dumps(examples.describe(), indent=2))
        return
    print(summary(examples, examples.source, most_labels=None))
    print(f"  first row: {', '.join(map(shown, (*examples.texts[0], examples.labels[0])))}")


def summary(examples: Examples, title: str, most_labels: int | None = 10) -> str:
    counts = [f"{label} ({count:,})" for label, count in examples.counts().items()]
    if most_labels and len(counts) > most_labels:
        counts[most_labels:] = [f"and {len(counts) - most_labels} more"]
    lines = [
        f"{title}: {len(examples):,} rows",
        f"text: column {' and '.join(map(shown, examples.text_columns))}",
        f"label: column {shown(examples.label_column)}: {', '.join(counts)}",
        *examples.notes,
    ]
    return "\n  ".join(lines)
