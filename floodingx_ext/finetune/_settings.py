"""What decides a run's weights, with the defaults of Flooding-X's published scripts."""

import dataclasses
from typing import Any

from floodingx_ext._runs import flag

SEARCH = "find-level"  # not a method to train with: plain training that takes readings
TWO_RUNS = "flooding-x-two-runs"  # a search, and then flooding at its level from the first step

# Where accordance must rise past, as a share of its value before any learning, -1 / (classes - 1).
RULES = {"zero": 0.0, "three-quarters": 0.25}

_SHARED = {"batch_size": 32, "epochs": 10, "warmup": "10%", "weight_decay": 0.01, "clip": 0.0}
_PROBING = {"probe_every": None, "probe_batches": 8, "patience": 2, "rule": "zero"}
_ASCENT = {"adv_steps": 3, "adv_step_size": 0.03, "adv_init": 0.05, "adv_bound": 0.0, "clip": 1.0}
_SHORT = {"batch_size": 16, "epochs": 5, "warmup": "500"}

# A method takes the settings that are listed for it, and no others of this kind.
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "plain": _SHARED,
    "flooding": _SHARED | {"level": None},
    "flooding-x": _SHARED | _PROBING,
    TWO_RUNS: _SHARED | _PROBING,
    "label-smoothing": _SHARED | {"smoothing": 0.1},
    "pgd": _SHARED | _ASCENT | {"epochs": 6, "warmup": "500", "weight_decay": 1e-6},
    "freelb": _SHARED | _ASCENT | {"adv_steps": 5},
    "tavat": _SHARED | _ASCENT | _SHORT | {"adv_init": 0.2, "adv_bound": 0.5, "weight_decay": 1e-6},
    "infobert": _SHARED
    | _ASCENT
    | _SHORT
    | {"adv_step_size": 0.04, "adv_init": 0.08, "info_beta": 0.005, "info_gamma": 0.005},
    SEARCH: _SHARED | _PROBING,
}
TRAINING_METHODS = [method for method in METHOD_DEFAULTS if method != SEARCH]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    method: str
    model: str = "google-bert/bert-base-uncased"
    seed: int = 42
    max_length: int | None = None  # 512 tokens, or what the model can take
    learning_rate: float = 2e-5
    precision: str = "fp32"
    micro_batch_size: int | None = None
    group_by_length: bool = False
    batch_size: int  # over all processes
    epochs: int
    warmup: str  # steps, or a share of the run such as "10%"
    weight_decay: float
    clip: float  # 0 for none
    level: float | None = None
    smoothing: float = 0.0
    probe_every: int | None = None
    probe_batches: int = 0
    patience: int = 0
    rule: str = "zero"
    adv_steps: int = 0
    adv_step_size: float = 0.0
    adv_init: float = 0.0
    adv_bound: float = 0.0  # 0 for none
    info_beta: float = 0.0
    info_gamma: float = 0.0

    def applicable(self) -> dict[str, Any]:
        """Return the settings that this method uses."""
        unused = _methods_by_setting().keys() - METHOD_DEFAULTS[self.method].keys()
        return {key: value for key, value in dataclasses.asdict(self).items() if key not in unused}


def rule_threshold(rule: str, classes: int) -> float:
    return 0.0 - RULES[rule] / (classes - 1)


def _methods_by_setting() -> dict[str, list[str]]:
    methods: dict[str, list[str]] = {}
    for method, defaults in METHOD_DEFAULTS.items():
        for name in defaults:
            methods.setdefault(name, []).append(method)
    return methods


def make_settings(method: str, **given: Any) -> Settings:
    """Fill in the method's defaults. None counts as not given."""
    given = {name: value for name, value in given.items() if value is not None}
    return settings_for_each([method], given)[0]


def settings_for_each(methods: list[str], given: dict[str, Any]) -> list[Settings]:
    """Give each method those of the ``given`` settings that it takes."""
    users = _methods_by_setting()
    for name in given.keys() & users.keys():
        if not set(methods) & set(users[name]):
            raise ValueError(
                f"{flag(name)} has no effect with {', '.join(methods)}; it belongs to "
                f"{', '.join(user for user in users[name] if user != SEARCH)}."
            )
    if "flooding" in methods and "level" not in given:
        raise ValueError(f"flooding needs --level. Get one from find-level, or use {TWO_RUNS}.")
    return [
        Settings(
            method=method,
            **METHOD_DEFAULTS[method]
            | {name: value for name, value in given.items() if method in users.get(name, methods)},
        )
        for method in methods
    ]
