"""The flags that the commands share. One that is not given is None."""

import dataclasses
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection, Sequence
from typing import Any

from floodingx_ext._cli.help import HELP
from floodingx_ext._cli.values import PARSERS
from floodingx_ext._runs import flag
from floodingx_ext.data import DATASETS, DataSource, ReadOptions
from floodingx_ext.finetune import METHOD_DEFAULTS, PRECISIONS, RULES, TRAINING_METHODS, Settings
from floodingx_ext.robustness import ATTACKS, PRESETS, TWO_RUNS

SOURCE = "file data_dir validation_file rows validation_rows"

_CHOICES: dict[str, Collection[str]] = {
    **dict.fromkeys(("dataset", "datasets"), DATASETS),
    **dict.fromkeys(("attack", "attacks"), ATTACKS),
    "method": TRAINING_METHODS,
    "methods": [*TRAINING_METHODS, TWO_RUNS],
    "precision": PRECISIONS,
    "rule": RULES,
    "preset": PRESETS,
    "quoting": ("csv", "none"),
}
_SWITCHES = {"overwrite": "store_true", "header": BooleanOptionalAction}
_LISTS = ("text", "label_map", "attack", "attacks", "datasets", "methods", "seeds")
_PLACEHOLDERS = {
    **dict.fromkeys(("data_dir", "output", "vectors", "use", "nltk_data", "wordnet"), "FOLDER"),
    **dict.fromkeys(("file", "validation_file"), "FILE"),
    **dict.fromkeys(("text", "label", "column"), "COLUMN"),
    **dict.fromkeys(("model", "masked_lm", "encoder", "device"), "NAME"),
    **{"label_map": "LABEL=CLASS", "separator": "CHARACTER", "validation_share": "SHARE"},
}


def add_flags(parser: ArgumentParser, title: str, names: str, **own_help: str) -> None:
    group = parser.add_argument_group(title)
    for name in names.split():
        options: dict[str, Any] = {"type": PARSERS.get(name, str)}
        if name in _CHOICES:
            options["choices"] = list(_CHOICES[name])
        else:
            options["metavar"] = _PLACEHOLDERS.get(name, "N")
        if name in _LISTS:
            options |= {"nargs": "+", "action": "extend", "required": name == "attack"}
        if name in _SWITCHES:
            options = {"action": _SWITCHES[name]}
        text = own_help.get(name, HELP[name])
        group.add_argument(flag(name), help=text.replace("%", "%%"), **options)


def add_reading_flags(parser: ArgumentParser) -> None:
    names = " ".join(field.name for field in dataclasses.fields(ReadOptions))
    add_flags(parser, "reading a file (default: worked out from the file)", names)


def add_training_flags(parser: ArgumentParser, methods: Sequence[str]) -> None:
    add_flags(parser, "data", f"dataset {SOURCE} validation_share split_seed")
    add_reading_flags(parser)
    add_setting_flags(parser, methods)
    add_flags(parser, "the run", "output overwrite device checkpoint_every")


def add_attack_flags(parser: ArgumentParser) -> None:
    add_flags(parser, "limits of an attack", "query_budget candidates subword_limit")
    resources = "vectors use nltk_data wordnet masked_lm encoder"
    add_flags(parser, "resources (default: their usual places)", resources)


def add_setting_flags(
    parser: ArgumentParser, methods: Sequence[str], without: Collection[str] = ()
) -> None:
    texts = {}
    for field in dataclasses.fields(Settings):
        name = field.name
        values = {m: METHOD_DEFAULTS[m][name] for m in methods if name in METHOD_DEFAULTS[m]}
        is_by_method = any(name in defaults for defaults in METHOD_DEFAULTS.values())
        if name not in ("method", *without) and (values or not is_by_method):
            texts[name] = HELP[name] + _defaults(values or {"": field.default})
    add_flags(parser, "training", " ".join(texts), **texts)


def _defaults(by_method: dict[str, Any]) -> str:
    usual = max(by_method.values(), key=list(by_method.values()).count)
    exceptions = [f"{value} for {method}" for method, value in by_method.items() if value != usual]
    return "" if usual is None else f" ({'; '.join([f'default: {usual}', *exceptions])})"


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
