"""Judges one model against another, or one method against another seed by seed.

Two models mostly fail on the same examples, so they are compared example by example.
"""

import statistics
from collections.abc import Mapping, Sequence

from floodingx_ext._options import flag
from floodingx_ext.finetune._train import SHARED_SETTINGS
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT
from floodingx_ext.robustness._judging.attacked import (
    CLEAN,
    TRAINED_ON_ITS_EDITS,
    WORST,
    AttackedModel,
)
from floodingx_ext.robustness._judging.classes import right_by_class
from floodingx_ext.robustness._judging.comparison import (
    Comparison,
    Outcome,
    loses_most_of_lead,
    loses_worst_case,
)
from floodingx_ext.robustness._judging.metrics import (
    chance_of_losing,
    examples_to_settle,
    paired_difference,
    reaches_of_seeds,
)

_LEAST_GAIN = 0.01  # a smaller difference is not worth more examples
_WIDE_INTERVAL = 15  # in points; it would hide the gains that are usual
_HOPE = 2  # half of the examples that would settle a difference still have a fair chance
_CHANCE_OF_A_FALSE_CLASS = 0.02  # over all classes; the exact test stays well below it

Pair = tuple[AttackedModel, AttackedModel]  # a model, and its baseline of the same seed


def objections(ours: AttackedModel, theirs: AttackedModel) -> list[str]:
    """Return why the difference between the two need not come from their methods.

    Any of these voids a verdict. Given models are judged as they are, whatever their settings.
    """
    unequal = unequal_settings(ours, theirs) if ours.stands_for_its_method else []
    return [*theirs.flaws, *ours.flaws, *unequal]


def unequal_settings(ours: AttackedModel, theirs: AttackedModel) -> list[str]:
    unequal = []
    if (one := ours.description) and (other := theirs.description):
        unequal = [
            f"{flag(name)} is {one['settings'][name]} against {other['settings'][name]}"
            for name in SHARED_SETTINGS
            if one["settings"][name] != other["settings"][name]
        ]
        if one["data"]["train"]["sha256"] != other["data"]["train"]["sha256"]:
            unequal.append("the training rows differ")
    return [f"{ours.title}: The settings are unequal: {'; '.join(unequal)}."] if unequal else []


def differences(pairs: Sequence[Pair], stage: str) -> list[list[int]]:
    """Return each seed's -1, 0 or 1 on each example that all of the models have met."""
    count = min(len(model.right[stage]) for pair in pairs for model in pair)
    return [[a.right[stage][i] - b.right[stage][i] for i in range(count)] for a, b in pairs]


def outcome_of(by_seed: Sequence[Sequence[int]], is_void: bool) -> Outcome:
    gain, sums = paired_difference(by_seed), list(map(sum, by_seed))
    if is_void:
        return "void"
    if gain["low"] > 0 and min(sums) > 0:
        return "harder"
    return "easier" if gain["high"] < 0 and max(sums) < 0 else "not shown"


def easier_classes(by_class: Mapping[str, Sequence[Sequence[int]]]) -> list[str]:
    """Return the classes that lose so clearly that, of so many, none would by chance."""
    most_chance = _CHANCE_OF_A_FALSE_CLASS / max(len(by_class), 1)
    return [
        label
        for label, by_seed in by_class.items()
        if chance_of_losing(by_seed) < most_chance and outcome_of(by_seed, False) == "easier"
    ]


def _class_differences(
    pairs: Sequence[Pair], stage: str, labels: Sequence[str]
) -> dict[str, list[list[int]]]:
    by_class: dict[str, list[list[int]]] = {}
    for pair in pairs:
        ours, theirs = (right_by_class(model, stage, labels) for model in pair)
        for label, own in ours.items():
            changes = [a - b for a, b in zip(own, theirs[label], strict=True)]
            by_class.setdefault(label, []).append(changes)
    return by_class


def _limits_of_gain(
    model: AttackedModel, gains: Mapping[str, Mapping[str, float]], hides_scores: bool
) -> list[str]:
    """Return the edits against which it gained, if they are of one family or all trained on."""
    counted = [name for name in model.attacks if name in EXACT or not hides_scores]
    gained = [name for name in counted if gains[name]["low"] > 0]
    taught = [name for name, own in model.attacks.items() if TRAINED_ON_ITS_EDITS in own.notes]
    if not gained:  # only their sum is clear
        gained = [name for name in counted if gains[name]["value"] > 0]
    families = list(dict.fromkeys(ATTACKS[name].family for name in gained))
    return families if len(families) == 1 or set(gained) <= set(taught) else []


def judge(
    name: str, baseline: str, pairs: Sequence[Pair], labels: Sequence[str], spare_rows: int = 0
) -> Comparison:
    by_stage = {stage: differences(pairs, stage) for stage in pairs[0][0].right}
    gains = {stage: paired_difference(by_seed) for stage, by_seed in by_stage.items()}
    stage = pairs[0][0].deciding_stage
    by_seed = by_stage[stage]
    by_class = {own: _class_differences(pairs, own, labels) for own in (CLEAN, stage)}
    losing = easier_classes(by_class[stage])
    warnings = list(dict.fromkeys(text for pair in pairs for text in objections(*pair)))
    outcome, more = outcome_of(by_seed, bool(warnings)), None
    if outcome in ("harder", "not shown") and (losing or loses_worst_case(gains)):
        outcome = "not shown"
    elif outcome == "not shown" and reaches_of_seeds(by_seed)[0] < abs(gains[stage]["value"]) / 100:
        missing = examples_to_settle(by_seed, _LEAST_GAIN) - len(by_seed[0])
        more = min(missing, spare_rows) if 0 < missing <= _HOPE * spare_rows else None
    hides = WORST in gains and loses_most_of_lead(gains, WORST)
    names = zip((name, baseline), pairs[0], strict=True)
    return Comparison(
        name=name,
        baseline=baseline,
        outcome=outcome,
        gains=gains,
        gain_by_seed=[100 * sum(own) / len(own) for own in by_seed],
        hides_scores=hides,
        more_examples=more,
        warnings=warnings,
        rests_on=stage,
        trained_on_the_edits=[own for own, model in names if model.knows_the_edits],
        class_gains={
            label: {own: paired_difference(by_class[own][label]) for own in by_class}
            for label in by_class[stage]
        },
        easier_classes=losing,
        against=_limits_of_gain(pairs[0][0], gains, hides) if outcome == "harder" else [],
        too_few=_too_few(by_seed, gains[stage]) if outcome == "not shown" and not losing else None,
    )


def _too_few(by_seed: Sequence[Sequence[int]], gain: Mapping[str, float]) -> str | None:
    pooled = paired_difference([list(map(statistics.fmean, zip(*by_seed, strict=True)))])
    if gain["low"] <= 0 <= gain["high"] and not pooled["low"] <= 0 <= pooled["high"]:
        return "seeds"
    return "examples" if pooled["high"] - pooled["low"] > _WIDE_INTERVAL else None
