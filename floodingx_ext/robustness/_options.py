"""The options that ``attack``, ``compare`` and ``table`` share."""

import dataclasses
import importlib.util
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from floodingx_ext._utils import install_advice
from floodingx_ext.finetune import CHOICES, READING, fields_in
from floodingx_ext.robustness._attacks import ATTACKS, USE_VERSIONS, AttackSettings, ResourcePaths

DEFAULT_ATTACKS = ("wordnet-swap", "char-edit")
DEFAULT_EXAMPLES = 200
LIMITS = tuple(
    f.name for f in dataclasses.fields(AttackSettings) if f.name not in ("attack", "seed")
)
RESOURCES = tuple(field.name for field in dataclasses.fields(ResourcePaths))
ATTACK_OPTIONS = (  # the keywords that both attack() and compare() take
    *("examples", "output", "overwrite", "device"),
    *("dataset", "data_dir", "column", "label_map", *READING, *LIMITS, *RESOURCES),
)
ATTACK_CHOICES: dict[str, Collection[Any]] = {
    **CHOICES,
    **dict.fromkeys(("attack", "attacks"), ATTACKS),
    "use_version": USE_VERSIONS,
}


def attack_settings(names: Iterable[str], given: Mapping[str, Any]) -> list[AttackSettings]:
    shared = fields_in(given, AttackSettings)
    shared.pop("attack", None)
    return [AttackSettings(name, **shared) for name in dict.fromkeys(names)]


def require_textattack(function: str) -> None:
    """Fail at once, and without the seconds that importing TextAttack takes."""
    if not importlib.util.find_spec("textattack"):
        message = f"{function} needs textattack. {install_advice('attack')}"
        raise ModuleNotFoundError(message, name="textattack")
