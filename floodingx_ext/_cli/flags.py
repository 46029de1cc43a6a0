"""The flags that the commands share. One that is not given is None."""

import dataclasses
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection, Sequence
from typing import Any

from floodingx_ext._cli.help import HELP
from floodingx_ext._runs import flag
from floodingx_ext.finetune import LISTS, METHOD_DEFAULTS, PARSERS, READING, SWITCHES, Settings
from floodingx_ext.robustness import ATTACK_CHOICES, LIMITS, PRESETS, RESOURCES

SOURCE = "file data_dir validation_file rows validation_rows"

_CHOICES = ATTACK_CHOICES | {"preset": PRESETS}
_MOST_CHOICES_IN_USAGE = 3  # argparse prints them up to four times
_PLACEHOLDERS = {
    **dict.fromkeys(("data_dir", "output", "vectors", "use", "nltk_data", "wordnet"), "FOLDER"),
    **dict.fromkeys(("file", "validation_file"), "FILE"),
    **dict.fromkeys(("text", "label", "column"), "COLUMN"),
    **dict.fromkeys(("model", "masked_lm", "encoder", "device", "encoding", "part"), "NAME"),
    **dict.fromkeys(("validation_share", "smoothing", "max_changed"), "SHARE"),
    **{"label_map": "LABEL=CLASS", "separator": "CHARACTER", "min_similarity": "COSINE"},
}


def add_flags(parser: ArgumentParser, title: str, names: str, **own_help: str) -> None:
    group = parser.add_argument_group(title)
    for name in names.split():
        options: dict[str, Any] = {"type": PARSERS.get(name, str)}
        text = own_help.get(name, HELP[name])
        if name in _CHOICES:
            options["choices"] = choices = list(_CHOICES[name])
            if len(choices) > _MOST_CHOICES_IN_USAGE:
                options["metavar"] = "NAME"
                text += f". The choices are {', '.join(map(str, choices))}"
        else:
            options["metavar"] = _PLACEHOLDERS.get(name, "N")
        if name in LISTS:
            options |= {"nargs": "+", "action": "extend"}
        if name in SWITCHES:
            is_one_way = name in ("overwrite", "drop_blank")
            options = {
                "action": "store_true" if is_one_way else BooleanOptionalAction,
                "default": None,
            }
        group.add_argument(flag(name), help=text.replace("%", "%%"), **options)


def add_reading_flags(parser: ArgumentParser) -> None:
    add_flags(parser, "reading a file (default: worked out from the file)", " ".join(READING))


def add_training_flags(parser: ArgumentParser, methods: Sequence[str]) -> None:
    add_flags(parser, "data", f"dataset {SOURCE} validation_share split_seed")
    add_reading_flags(parser)
    add_setting_flags(parser, methods)
    add_flags(parser, "the run", "output overwrite device checkpoint_every")


def add_attack_flags(parser: ArgumentParser) -> None:
    add_flags(parser, "limits of an attack", " ".join(LIMITS))
    add_flags(parser, "resources (default: their usual places)", " ".join(RESOURCES))


def add_setting_flags(
    parser: ArgumentParser,
    methods: Sequence[str],
    without: Collection[str] = (),
    *,
    are_equal: bool = False,
) -> None:
    """If the methods' settings ``are_equal``, each method has the defaults of plain training."""
    texts = {}
    for field in dataclasses.fields(Settings):
        name = field.name
        values = {m: METHOD_DEFAULTS[m][name] for m in methods if name in METHOD_DEFAULTS[m]}
        if are_equal and name != "clip" and "plain" in values:
            values = {"plain": values["plain"]}
        is_by_method = any(name in defaults for defaults in METHOD_DEFAULTS.values())
        if name not in ("method", *without) and (values or not is_by_method):
            texts[name] = HELP[name] + _defaults(values or {"": field.default})
    add_flags(parser, "training", " ".join(texts), **texts)


def _defaults(by_method: dict[str, Any]) -> str:
    usual = max(by_method.values(), key=list(by_method.values()).count)
    exceptions = [f"{value} for {method}" for method, value in by_method.items() if value != usual]
    return (
        ""
        if usual is None or usual is False
        else f" ({'; '.join([f'default: {usual}', *exceptions])})"
    )


def given(args: Namespace) -> dict[str, Any]:
    """Return the flags that were given."""
    return {k: v for k, v in vars(args).items() if v is not None and k != "run"}


def data_and_keywords(args: Namespace) -> tuple[Any, dict[str, Any]]:
    """Return the arguments for the function of a command's name."""
    keywords = given(args)
    if "validation_file" in keywords:
        keywords["validation"] = keywords.pop("validation_file")
    return keywords.pop("file", None), keywords
