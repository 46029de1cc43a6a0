"""The flags that the commands share. One that is not given is None."""

import dataclasses
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext.finetune._classifier import PRECISIONS
from floodingx_ext.finetune._commands import flag_types as types
from floodingx_ext.finetune._data.named import DATASETS
from floodingx_ext.finetune._data.splits import DataSource
from floodingx_ext.finetune._data.table import ReadOptions
from floodingx_ext.finetune._settings import METHOD_DEFAULTS, RULES, Settings, flag

_CHOICES = {"precision": list(PRECISIONS), "rule": list(RULES)}
_SETTINGS: dict[str, tuple[Any, str]] = {
    "model": (str, "a Hugging Face name or folder"),
    "epochs": (types.whole(1), "passes over the rows"),
    "batch_size": (types.whole(1), "rows a step, over all processes"),
    "micro_batch_size": (types.whole(1), "the most rows in one pass, to save memory"),
    "learning_rate": (types.positive, "AdamW's peak rate, which then falls linearly"),
    "warmup": (types.warmup, "steps, or a share of the run"),
    "weight_decay": (types.non_negative, "not applied to biases and normalisation weights"),
    "clip": (types.non_negative, "the largest gradient norm, or 0 for no limit"),
    "max_length": (types.whole(1), "tokens a row (default: 512, or the model's limit)"),
    "precision": (str, "bf16 and fp16 are mixed precision"),
    "seed": (types.whole(0), "for the new head, the order of rows and dropout"),
    "level": (types.non_negative, "the flood level b, for flooding"),
    "probe_every": (types.whole(1), "steps between readings of accordance (default: by run size)"),
    "probe_batches": (types.whole(2), "batches a reading"),
    "patience": (types.whole(2), "readings that a turn must last"),
    "rule": (str, "what accordance must pass; zero is the paper's"),
    "adv_steps": (types.whole(1), "K, the ascents of PGD and the passes of the others"),
    "adv_step_size": (types.non_negative, "alpha, the length of an ascent"),
    "adv_init": (types.non_negative, "m, the size of the random start"),
    "adv_bound": (types.non_negative, "epsilon, the largest perturbation, or 0 for no limit"),
    "info_beta": (types.non_negative, "the weight of InfoBERT's bottleneck"),
    "info_gamma": (types.non_negative, "the weight of InfoBERT's anchored features"),
}


def add_reading_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "reading a file (default: worked out from the file)"
    ).add_argument
    add("--text", nargs="+", action="extend", metavar="COLUMN", help="one column, or two for pairs")
    add("--label", metavar="COLUMN", help="a column is a name, or a number from 1")
    add("--separator", type=types.separator, help="one character, or tab")
    add("--quoting", choices=("csv", "none"), help="none: quotes are plain text")
    add("--header", action=BooleanOptionalAction, help="whether the first row names the columns")


def add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--file", type=Path, help="training rows: CSV, TSV, JSON lines or Parquet")
    add("--dataset", type=str.lower, choices=DATASETS, help="from the hub, --data-dir or --file")
    add("--data-dir", type=Path, metavar="FOLDER", help="the standard files of --dataset")
    add("--validation-file", type=Path, metavar="FILE")
    add("--validation-share", type=types.share, metavar="SHARE", help="otherwise held out (0.1)")
    add("--rows", type=types.whole(2), metavar="N", help="train on a stratified sample")
    add("--validation-rows", type=types.whole(1), metavar="N", help="validate on one")
    add("--split-seed", type=types.whole(0), metavar="N", help="for the split and the samples (0)")
    add_reading_flags(parser)


def add_setting_flags(
    parser: ArgumentParser, methods: Sequence[str], without: Collection[str] = ()
) -> None:
    add = parser.add_argument_group("training").add_argument
    for field in dataclasses.fields(Settings):
        is_by_method = any(field.name in defaults for defaults in METHOD_DEFAULTS.values())
        by_method = {m: METHOD_DEFAULTS[m].get(field.name, dataclasses.MISSING) for m in methods}
        values = {m: value for m, value in by_method.items() if value is not dataclasses.MISSING}
        if field.name in ("method", *without) or (is_by_method and not values):
            continue
        parse, summary = _SETTINGS[field.name]
        add(
            flag(field.name),
            type=parse,
            choices=_CHOICES.get(field.name),
            metavar=None if field.name in _CHOICES else "NAME" if parse is str else "N",
            help=(summary + _defaults(values or {"": field.default})).replace("%", "%%"),
        )


def _defaults(by_method: dict[str, Any]) -> str:
    usual = max(by_method.values(), key=list(by_method.values()).count)
    exceptions = [f"{method} {value}" for method, value in by_method.items() if value != usual]
    return "" if usual is None else f" ({'; '.join([f'default: {usual}', *exceptions])})"


def add_run_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the run").add_argument
    add("--output", type=Path, metavar="FOLDER", help="default: runs/DATA-METHOD")
    add("--overwrite", action="store_true", help="discard the run there and start again")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add("--checkpoint-every", type=types.whole(1), metavar="N", help="steps (default: by time)")


def given(args: Namespace, fields_of: type) -> dict[str, Any]:
    """Return the flags that were given, of those named as a dataclass's fields."""
    values = {
        field.name: getattr(args, field.name, None) for field in dataclasses.fields(fields_of)
    }
    return {name: value for name, value in values.items() if value is not None}


def read_options(args: Namespace) -> ReadOptions:
    if len(args.text or ()) > 2:
        raise ValueError(f"--text names {len(args.text)} columns, but a row has one text or two.")
    return dataclasses.replace(ReadOptions(**given(args, ReadOptions)), text=tuple(args.text or ()))


def data_source(args: Namespace) -> DataSource:
    return DataSource(**given(args, DataSource), options=read_options(args))


def as_flags(values: dict[str, Any]) -> list[str]:
    """Turn what :func:`given` returns back into a command's words."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        for item in map(str, value if isinstance(value, list) else [value]):
            item = "tab" if item == "\t" else item
            words += [f"{flag(name)}={item}"] if item.startswith("-") else [flag(name), item]
    return words
