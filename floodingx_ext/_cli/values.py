"""Parsers of flag values. argparse puts the flag's name before their messages."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from floodingx_ext.data import SEPARATORS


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
        whole(2): "probe_batches patience rows query_budget",
        positive: "learning_rate",
        non_negative: "weight_decay clip level adv_step_size adv_init adv_bound info_beta "
        "info_gamma",
        share: "validation_share",
        warmup: "warmup",
        separator: "separator",
        label_pair: "label_map",
        Path: "file data_dir validation_file output vectors use nltk_data wordnet",
        str.lower: "method methods dataset datasets attack attacks",
    }.items()
    for name in names.split()
}
