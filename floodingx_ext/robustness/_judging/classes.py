"""Figures for each class, since a mean over the file can hide that a rare one has been lost."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from floodingx_ext.robustness._judging.attacked import CLEAN, AttackedModel
from floodingx_ext.robustness._judging.metrics import percentage

# By class: its number of "examples", and an estimate for each of two stages.
ClassFigures: TypeAlias = dict[str, dict[str, Any]]


def right_by_class(
    model: AttackedModel, stage: str, labels: Sequence[str]
) -> dict[str, list[bool]]:
    """``labels`` are those of the sample and then of its extra rows."""
    by_class: dict[str, list[bool]] = {label: [] for label in sorted(labels)}
    for label, is_right in zip(labels, model.with_extra_rows.right[stage], strict=True):
        by_class[label].append(is_right)
    return by_class


def class_figures(
    seeds: Sequence[AttackedModel], stage: str, labels: Sequence[str]
) -> ClassFigures:
    """The intervals count each example once, however many seeds have met it."""
    figures: ClassFigures = {}
    for name in (CLEAN, stage):
        by_seed = [right_by_class(model, name, labels) for model in seeds]
        for label, first in by_seed[0].items():
            right = sum(sum(own[label]) for own in by_seed)
            estimate = percentage(right, len(first) * len(seeds), len(seeds))
            figures.setdefault(label, {"examples": len(first)})[name] = estimate
    return figures


def extra_rows_note(figures: Mapping[str, Mapping[str, Any]], examples: int) -> list[str]:
    extra = sum(own["examples"] for own in figures.values()) - examples
    if not extra:
        return []
    return [f"The classes' figures include {extra:,} more examples, of classes that had too few."]
