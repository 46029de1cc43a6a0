"""What decides a run's weights, with the defaults of Flooding-X's published scripts."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch

from floodingx_ext._edits import EDIT_KINDS
from floodingx_ext._flooding import PROBE_BATCHES, RULES, TURN
from floodingx_ext._options import (
    FOLDER,
    NAME,
    NON_NEGATIVE,
    ON_OR_OFF,
    POSITIVE,
    SHARE,
    Kind,
    Parsed,
    flag,
    one_of,
    option,
    options_of,
    whole,
)

SEARCH = "find-level"  # not a method to train with: plain training that takes readings
TWO_RUNS = "flooding-x-two-runs"  # a search, and then flooding at its level from the first step
CONSISTENCY = "consistency"  # the one method that always trains on edits
_ADVERSARIAL = ("pgd", "freelb", "tavat", "infobert")
_PROBING = ("flooding-x", TWO_RUNS, SEARCH)
TRAINING_METHODS = (
    *("plain", "flooding", "flooding-x", TWO_RUNS, "label-smoothing", CONSISTENCY),
    *_ADVERSARIAL,
)
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
EDIT_SHARE = 0.25  # a larger share costs clean accuracy


def _warmup(value: object) -> str:
    if not re.fullmatch(r"\d{1,18}|\d{1,2}(\.\d+)?%", text := str(value)):
        raise ValueError(f"must be steps, such as 500, or a share, such as 10%, not {text!r}")
    return text


@dataclasses.dataclass(frozen=True)
class WordNetPaths:
    wordnet: Path | None = option(
        FOLDER, help="The folder of WordNet's database files, which give the synonyms."
    )
    nltk_data: Path | None = option(
        FOLDER,
        help="A folder with NLTK's data: WordNet, and the stopwords and tagger of the paper's "
        "attacks.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    method: str = option(
        one_of(TRAINING_METHODS),
        "flooding-x",
        help=f"The training method. {TWO_RUNS} floods a second run from its first step. Without "
        "this flag, --level selects flooding, and --edits alone selects plain.",
    )
    model: str = option(
        NAME,
        "google-bert/bert-base-uncased",
        help="The Hugging Face name or the folder of the model to fine-tune.",
    )
    edits: float | None = option(
        SHARE,
        exceptions={CONSISTENCY: 0.5},
        help="Train on typos and synonyms: edit this share of each row's words, anew in every "
        f"epoch; try {EDIT_SHARE}. It combines with every method. In compare and table, the "
        "plain baseline and --levels train without edits.",
    )
    edit_kind: str = option(
        one_of(EDIT_KINDS), "both", help="Which edits --edits makes; synonyms need WordNet."
    )
    seed: int = option(
        whole(0),
        42,
        help="Random seed for the classification head, the row order, the edits and dropout.",
    )
    max_length: int | None = option(
        whole(1), help="Cut rows to N tokens (default: 512, or the model's limit)."
    )
    learning_rate: float = option(
        POSITIVE, 2e-5, help="AdamW's peak learning rate, which then falls linearly."
    )
    precision: str = option(
        one_of(PRECISIONS), "fp32", help="The number format; bf16 and fp16 use mixed precision."
    )
    micro_batch_size: int | None = option(
        whole(1), help="Run the model on at most N rows at once, which saves memory and padding."
    )
    group_by_length: bool = option(
        ON_OR_OFF,
        False,
        help="Whether to batch rows of like length, which saves the time spent on padding.",
    )
    batch_size: int = option(
        whole(1),
        32,
        exceptions={"tavat": 16, "infobert": 16},
        help="Number of rows per optimizer step, summed over all processes.",
    )
    epochs: int = option(
        whole(1),
        10,
        exceptions={"pgd": 6, "tavat": 5, "infobert": 5},
        help="Number of passes over the training rows.",
    )
    warmup: str = option(
        Kind(_warmup, "N"),
        "10%",
        exceptions={"pgd": "500", "tavat": "500", "infobert": "500"},
        help="Length of the learning rate's warm-up, in steps or as a share of the run.",
    )
    weight_decay: float = option(
        NON_NEGATIVE,
        0.01,
        exceptions={"pgd": 1e-6, "tavat": 1e-6},
        help="Weight decay, which spares biases and normalisation weights.",
    )
    clip: float = option(
        NON_NEGATIVE,
        0.0,
        exceptions=dict.fromkeys(_ADVERSARIAL, 1.0),
        help="Clip the gradient to this norm; 0 turns clipping off.",
    )
    level: float | None = option(NON_NEGATIVE, methods=["flooding"], help="The flood level b.")
    smoothing: float = option(
        SHARE,
        0.1,
        methods=["label-smoothing"],
        help="Share of each label's probability that is spread over all classes.",
    )
    consistency_weight: float = option(
        NON_NEGATIVE,
        1.0,
        methods=[CONSISTENCY],
        help="Weight of the divergence between the answers to a text and to its edit.",
    )
    probe_every: int | None = option(
        whole(1),
        methods=_PROBING,
        help="Read accordance every N steps (default: set by the size of the run).",
    )
    probe_batches: int = option(
        whole(2),
        PROBE_BATCHES,
        methods=_PROBING,
        help="Number of batches that each reading of accordance uses.",
    )
    patience: int = option(
        whole(2),
        2,
        methods=_PROBING,
        help="Number of readings for which a rise or a turn of accordance must last.",
    )
    rule: str = option(
        one_of(RULES),
        TURN,
        methods=_PROBING,
        help="How accordance gives the level: where it turns positive, from the middle of its "
        "whole rise, or where it clearly passes zero or three quarters of the way to it.",
    )
    adv_steps: int = option(
        whole(1),
        3,
        exceptions={"freelb": 5},
        methods=_ADVERSARIAL,
        help="K: number of ascent steps for PGD, or of passes for the other methods.",
    )
    adv_step_size: float = option(
        NON_NEGATIVE,
        0.03,
        exceptions={"infobert": 0.04},
        methods=_ADVERSARIAL,
        help="alpha: length of each ascent step on the embeddings.",
    )
    adv_init: float = option(
        NON_NEGATIVE,
        0.05,
        exceptions={"tavat": 0.2, "infobert": 0.08},
        methods=_ADVERSARIAL,
        help="m: size of the random perturbation that the ascent starts at.",
    )
    adv_bound: float = option(
        NON_NEGATIVE,
        0.0,
        exceptions={"tavat": 0.5},
        methods=_ADVERSARIAL,
        help="epsilon: largest norm of a perturbation; 0 means no limit.",
    )
    info_beta: float = option(
        NON_NEGATIVE, 0.005, methods=["infobert"], help="Weight of the information bottleneck."
    )
    info_gamma: float = option(
        NON_NEGATIVE, 0.005, methods=["infobert"], help="Weight of the anchored-feature term."
    )
    # These are no options of their own, and so are not stored with a run.
    paths: WordNetPaths = WordNetPaths()
    takes_readings: bool = False  # as a plain run does for the levels of compare

    @property
    def adds_edits(self) -> bool:
        """Whether edits join a method that could do without them."""
        return bool(self.edits) and self.method != CONSISTENCY

    @property
    def recipe(self) -> str:
        """The run's name in a folder."""
        return f"{self.method}+edits" if self.adds_edits else self.method

    def without_edits(self) -> "Settings":
        return dataclasses.replace(self, edits=None, edit_kind=Settings.edit_kind)

    def applicable(self) -> dict[str, Any]:
        """Return the settings that this method uses."""
        names = [*_defaults_of(self.method), *(READING_SETTINGS if self.takes_readings else ())]
        return {name: getattr(self, name) for name in names}


class SettingKeywords(TypedDict, total=False):
    model: str | os.PathLike[str] | None
    max_length: int | None
    learning_rate: float | None
    precision: str | None
    micro_batch_size: int | None
    group_by_length: bool | None
    batch_size: int | None
    epochs: int | None
    warmup: str | int | None
    weight_decay: float | None
    clip: float | None
    probe_every: int | None
    probe_batches: int | None
    patience: int | None
    rule: str | None


class WordNetKeywords(TypedDict, total=False):
    wordnet: str | os.PathLike[str] | None
    nltk_data: str | os.PathLike[str] | None


class EditKeywords(TypedDict, total=False):
    edits: float | None
    edit_kind: str | None


class MethodKeywords(SettingKeywords, total=False):
    level: float | None
    smoothing: float | None
    consistency_weight: float | None
    adv_steps: int | None
    adv_step_size: float | None
    adv_init: float | None
    adv_bound: float | None
    info_beta: float | None
    info_gamma: float | None


# Runs are comparable only if these agree. Clipping is part of the adversarial methods.
SHARED_SETTINGS = (
    *("model", "max_length", "learning_rate", "precision", "group_by_length"),
    *("batch_size", "epochs", "warmup", "weight_decay"),
)


PROBE_SETTINGS = [name for name, own in options_of(Settings).items() if SEARCH in own.methods]
READING_SETTINGS = ("probe_every", "probe_batches")


def _defaults_of(method: str) -> dict[str, Any]:
    return {
        name: declared.exceptions.get(method, declared.default)
        for name, declared in options_of(Settings).items()
        if not declared.methods or method in declared.methods
    }


def settings_for(method: str, parsed: Parsed, among: Sequence[str] = ()) -> Settings:
    """Give ``method`` the settings that it takes. Refuse one that none of the methods takes."""
    methods, own = among or [method], _defaults_of(method)
    for name, declared in options_of(Settings).items():
        if name in parsed.given and declared.methods and not {*methods} & {*declared.methods}:
            raise ValueError(
                f"{flag(name)} has no effect with {', '.join(methods)}; it belongs to "
                f"{', '.join(user for user in declared.methods if user != SEARCH)}."
            )
    values = {**own, **parsed.defaults, **parsed.given, "method": method}
    if method == "flooding" and values["level"] is None:
        raise ValueError(f"flooding needs --level. Get one from find-level, or use {TWO_RUNS}.")
    if "edit_kind" in parsed.given and values["edits"] is None and CONSISTENCY not in methods:
        raise ValueError("--edit-kind has no effect without --edits.")
    settings = Settings(**{name: values[name] for name in own}, paths=parsed.make(WordNetPaths))
    return settings if settings.edits else settings.without_edits()
