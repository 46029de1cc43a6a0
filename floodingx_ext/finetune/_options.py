"""Checks the options of a job, alike for a flag and for a keyword argument of the same name."""

import dataclasses
import difflib
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from floodingx_ext._runs import flag
from floodingx_ext.data import DATASETS, SEPARATORS, ReadOptions
from floodingx_ext.finetune._classifier import PRECISIONS
from floodingx_ext.finetune._settings import RULES, TRAINING_METHODS

CHOICES: dict[str, Collection[str]] = {
    **dict.fromkeys(("dataset", "datasets"), DATASETS),
    **dict.fromkeys(("method", "methods"), TRAINING_METHODS),
    "precision": PRECISIONS,
    "rule": RULES,
    "quoting": ("csv", "single", "none"),
}
SWITCHES = ("overwrite", "header", "drop_blank", "group_by_length", "shuffle", "class_pairs")
LISTS = ("text", "label_map", "attack", "attacks", "datasets", "methods", "seeds")
READING = tuple(field.name for field in dataclasses.fields(ReadOptions))
SAMPLING = ("rows", "validation_rows", "validation_share", "split_seed")


def whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,18}", text) or int(text) < least:
            raise ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")
        return int(text)

    return parse


def _number(is_allowed: Callable[[float], bool], description: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_allowed(value)):
            raise ArgumentTypeError(f"must be a number {description}, not {text!r}")
        return value

    return parse


positive = _number(lambda value: value > 0, "above 0")
non_negative = _number(lambda value: value >= 0, "of at least 0")
share = _number(lambda value: 0 < value < 1, "between 0 and 1")


def warmup(text: str) -> str:
    if not re.fullmatch(r"\d{1,18}|\d{1,2}(\.\d+)?%", text):
        raise ArgumentTypeError(
            f"must be steps, such as 500, or a share, such as 10%, not {text!r}"
        )
    return text


def separator(text: str) -> str:
    by_name = {name: character for character, name in SEPARATORS.items()} | {r"\t": "\t"}
    character = by_name.get(text.lower(), text)
    if len(character) != 1 or character in '"\r\n':
        raise ArgumentTypeError(f"must be one character or 'tab', not {text!r}")
    return character


def label_pair(text: str) -> tuple[str, str]:
    label, _, output = text.rpartition("=")
    if not (label and output):
        raise ArgumentTypeError(f"must be LABEL=CLASS, such as neg=NEGATIVE or neg=0, not {text!r}")
    return label, output


PARSERS: dict[str, Callable[[str], Any]] = {
    name: parse
    for parse, names in {
        whole(0): "seed seeds split_seed",
        whole(1): "epochs batch_size micro_batch_size max_length probe_every adv_steps examples "
        "validation_rows checkpoint_every candidates subword_limit",
        whole(2): "probe_batches patience rows query_budget use_version",
        positive: "learning_rate",
        non_negative: "weight_decay clip level adv_step_size adv_init adv_bound info_beta "
        "info_gamma",
        share: "validation_share smoothing max_changed min_similarity",
        warmup: "warmup",
        separator: "separator",
        label_pair: "label_map",
        Path: "file data_dir validation_file output vectors use nltk_data wordnet",
        str.lower: "method methods dataset datasets attack attacks",
    }.items()
    for name in names.split()
}


def checked(
    function: str,
    given: Mapping[str, Any],
    names: Collection[str],
    choices: Mapping[str, Collection[Any]] = CHOICES,
) -> dict[str, Any]:
    """Return the options that are not None, each parsed as its flag would be."""
    for name in given.keys() - set(names):
        close = difflib.get_close_matches(name, names, n=1)
        advice = f" Did you mean {close[0]}?" if close else ""
        raise TypeError(f"{function}() has no option {name!r}.{advice}")

    def parsed(name: str, value: Any) -> Any:
        try:
            value = PARSERS.get(name, str)(str(value))
        except ArgumentTypeError as error:
            raise ValueError(f"{name} {error}.") from None
        if name in choices and value not in choices[name]:
            allowed = ", ".join(map(str, choices[name]))
            raise ValueError(f"{name} must be one of {allowed}, not {value!r}.")
        return value

    options: dict[str, Any] = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in SWITCHES:
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
            options[name] = value
        elif name == "label_map":
            options[name] = {str(label): str(output) for label, output in dict(value).items()}
        elif name in LISTS:
            is_several = isinstance(value, Iterable) and not isinstance(value, str)
            options[name] = [parsed(name, item) for item in (value if is_several else [value])]
        else:
            options[name] = parsed(name, value)
    return options


def fields_in(given: Mapping[str, Any], fields_of: type) -> dict[str, Any]:
    """Return those of the options that are fields of a dataclass."""
    return {f.name: given[f.name] for f in dataclasses.fields(fields_of) if f.name in given}


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Turn checked options back into a command's words."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        for item in map(str, value if isinstance(value, list) else [value]):
            item = "tab" if item == "\t" else item
            words += [f"{flag(name)}={item}"] if item.startswith("-") else [flag(name), item]
    return words
