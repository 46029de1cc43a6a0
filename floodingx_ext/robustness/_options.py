"""The options that ``attack``, ``compare`` and ``table`` share."""

import dataclasses
import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from floodingx_ext._options import COLUMN, POSITIVE, Kind, Parsed, one_of, option, whole
from floodingx_ext._runs import RunOptions
from floodingx_ext._utils import install_advice
from floodingx_ext.data import DATA_SECTIONS, label_key, shown
from floodingx_ext.finetune._train import (
    TRAINING_METHODS,
    EditKeywords,
    MethodKeywords,
    Settings,
    WordNetKeywords,
)
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT, AttackSettings, ResourcePaths

_Folder: TypeAlias = str | os.PathLike[str] | None
Names: TypeAlias = str | Sequence[str] | None
LabelMap: TypeAlias = Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None

AUTO = "auto"
_DEFAULT_ATTACKS = (*EXACT, "wordnet-swap", "char-edit")


def _label_pair(value: Any) -> tuple[str, str]:
    label, output = value.rpartition("=")[::2] if isinstance(value, str) else map(str, value)
    if not (label and output):
        raise ValueError(f"must be LABEL=CLASS, such as neg=NEGATIVE or neg=0, not {value!r}")
    return label, output


def _level(value: Any) -> float | str:
    try:
        return AUTO if str(value).lower() == AUTO else float(POSITIVE.parse(value))
    except ValueError:
        raise ValueError(f"must be numbers above 0, or {AUTO}, not {str(value)!r}") from None


@dataclasses.dataclass(frozen=True)
class AttackPlan:
    attack: tuple[str, ...] = option(
        one_of(ATTACKS),
        _DEFAULT_ATTACKS,
        help="The attacks to run. one-typo and one-synonym try every edit of one word; the "
        "others search. The paper's are textfooler, bert-attack and textbugger. With "
        "-margin, a search steers by the logit margin instead of by probabilities. Without "
        "TextAttack, the default has no search.",
    )
    attacks: tuple[str, ...] = option(
        one_of(ATTACKS), _DEFAULT_ATTACKS, help="The attacks to run, as for the command attack."
    )
    examples: int = option(
        whole(1),
        200,
        help="Number of examples to attack, per model and attack. In attack and compare, the exact "
        "attacks also take further rows of any class that has few among them.",
    )
    column: str | None = option(
        COLUMN, help="Which text of a pair to edit: its column's name, 1, 2 or both (default: 2)."
    )
    label_map: tuple[tuple[str, str], ...] = option(
        Kind(_label_pair, "LABEL=CLASS"),
        (),
        help="Match a label in the data to a class of the model, such as neg=LABEL_0.",
    )

    def __post_init__(self) -> None:
        classes: dict[str, str] = {}
        for label, output in self.label_map:
            if label_key(classes.setdefault(label_key(label), output)) != label_key(output):
                raise ValueError(
                    f"--label-map gives {shown(label)} both {shown(classes[label_key(label)])} and "
                    f"{shown(output)}, but a label has one right class."
                )


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    methods: tuple[str, ...] = option(
        one_of(TRAINING_METHODS), (), help="The training methods to compare with plain training."
    )
    levels: tuple[float | str, ...] = option(
        Kind(_level, "LEVEL"),
        (),
        help="Flood plain training at each of these levels. compare picks the best on a third of "
        f"the rows and judges it on the others, and with {AUTO} it spreads four levels over the "
        "range that the plain run finds.",
    )
    seeds: tuple[int, ...] = option(
        whole(0), (Settings.seed,), help="Train one model with each of these random seeds."
    )

    @property
    def given_levels(self) -> set[float]:
        return {level for level in self.levels if not isinstance(level, str)}


class AttackingKeywords(WordNetKeywords, total=False):
    examples: int | None
    column: str | int | None
    query_budget: int | None
    candidates: int | None
    subword_limit: int | None
    max_changed: float | None
    min_similarity: float | None
    shuffle: bool | None
    vectors: _Folder
    use: _Folder
    use_version: int | None
    masked_lm: _Folder
    encoder: _Folder


class GridKeywords(AttackingKeywords, MethodKeywords, EditKeywords, total=False):
    attacks: Names
    methods: Names
    levels: float | str | Iterable[float | str] | None
    seeds: int | Iterable[int] | None


ATTACK_SECTIONS = {
    "the attacks": AttackPlan,
    **DATA_SECTIONS,
    "the run": RunOptions,
    "limits of an attack": AttackSettings,
    "resources (default: their usual places)": ResourcePaths,
}
GRID_SECTIONS = {"the models": TrainingPlan, **ATTACK_SECTIONS, "training": Settings}


def attack_settings(names: Iterable[str], parsed: Parsed) -> list[AttackSettings]:
    return [parsed.make(AttackSettings, attack=name) for name in dict.fromkeys(names)]


def can_search() -> bool:
    """This is quicker than importing TextAttack."""
    return importlib.util.find_spec("textattack") is not None


def usable_attacks(
    function: str, names: Sequence[str], are_given: bool
) -> tuple[list[str], list[str]]:
    """Also return a note on those left out."""
    exact = [name for name in names if name in EXACT]
    if len(exact) == len(names) or can_search():
        return list(names), []
    if are_given or not exact:
        message = f"{function} needs textattack. {install_advice('attack')}"
        raise ModuleNotFoundError(message, name="textattack")
    return exact, ["No search ran, because TextAttack is not installed."]
