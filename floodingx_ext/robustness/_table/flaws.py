"""What makes a comparison of two training runs say nothing about their methods."""

from collections.abc import Mapping
from typing import Any

from floodingx_ext._runs import flag
from floodingx_ext.finetune import StoredRun, reversed_steps

# Clipping is left out, because it is part of the adversarial methods.
_SHARED_SETTINGS = (
    *("model", "max_length", "learning_rate", "precision", "group_by_length"),
    *("batch_size", "epochs", "warmup", "weight_decay"),
)


def never_flooded(run: StoredRun) -> list[str]:
    if "flood_level" not in run.result() or reversed_steps(run.events()):
        return []
    return ["Flooding never reversed a step, so this run equals plain training."]


def unequal_settings(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Compare the descriptions of two runs in all that does not belong to their methods."""
    differences = [
        f"{flag(name)} is {ours['settings'][name]} against {theirs['settings'][name]}"
        for name in _SHARED_SETTINGS
        if ours["settings"][name] != theirs["settings"][name]
    ]
    if ours["data"]["train"]["sha256"] != theirs["data"]["train"]["sha256"]:
        differences.append("the training rows differ")
    return [f"The settings are unequal: {'; '.join(differences)}."] if differences else []
