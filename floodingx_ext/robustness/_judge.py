"""Judges one model against another, or one method against another seed by seed.

Two models mostly fail on the same examples, so they are compared example by example.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

from floodingx_ext._options import flag
from floodingx_ext.data import shown
from floodingx_ext.finetune._train import SHARED_SETTINGS
from floodingx_ext.robustness._attacked import (
    CLEAN,
    EVERY_EDIT,
    MARGIN,
    TRAINED_ON_ITS_EDITS,
    USUAL,
    WORST,
    AttackedModel,
)
from floodingx_ext.robustness._attacks import ATTACKS, EXACT
from floodingx_ext.robustness._classes import right_by_class
from floodingx_ext.robustness._metrics import (
    chance_of_losing,
    examples_to_settle,
    formatted,
    paired_difference,
    reaches_of_seeds,
)

_LEAST_GAIN = 0.01  # a smaller difference is not worth more examples
_HOPE = 2  # half of the examples that would settle a difference still have a fair chance
_CHANCE_OF_A_FALSE_CLASS = 0.02  # over all classes; the exact test stays well below it
_FROM_95_TO_99 = 1.31  # how much wider a 99% interval is
_TITLES = {EVERY_EDIT: "exact accuracy", WORST: "worst-case accuracy", CLEAN: "clean accuracy"}

Outcome = Literal["harder", "easier", "not shown", "void"]
Pair = tuple[AttackedModel, AttackedModel]  # a model, and its baseline of the same seed


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How the model ``name`` fares against ``baseline``.

    ``gains`` holds a ``value`` in points with its paired 95% interval from ``low`` to ``high``, for
    ``"clean"``, each attack, ``"exact"``, ``"usual"``, ``"margin"`` and ``"worst"``. The outcome
    ``rests_on`` ``"exact"``, or on ``"worst"`` if no exact attack ran. ``hides_scores`` says that a
    gain under the usual searches vanished in the worst case. ``trained_on_the_edits`` names those
    of the two that were trained on the kind of edits that judged them.

    ``class_gains`` holds the clean and the deciding gain of each class, and ``easier_classes``
    names those that clearly lose. Where a model is harder only ``against`` some edits, such as
    ``"typos"``, that lists them.
    """

    name: str
    baseline: str
    outcome: Outcome
    gains: dict[str, dict[str, float]]
    gain_by_seed: list[float]
    hides_scores: bool
    more_examples: int | None
    warnings: list[str]
    rests_on: str
    trained_on_the_edits: list[str]
    class_gains: dict[str, dict[str, dict[str, float]]]
    easier_classes: list[str]
    against: list[str]

    @property
    def is_behind(self) -> bool:
        """Whether it is clearly easier to attack: overall, in one class or in the worst case."""
        return self.outcome == "easier" or bool(self.where_behind)

    @property
    def where_behind(self) -> str:
        """The words that say so, if it is behind in a class or in the worst case."""
        if classes := self.easier_classes:
            noun = "classes" if classes[1:] else "class"
            return f" in the {noun} {', '.join(map(shown, classes))}"
        is_behind = WORST in self.gains and loses_beyond_doubt(self.gains[WORST])
        return " in the worst case" if is_behind else ""

    def __str__(self) -> str:
        gain, seeds = self.gains[self.rests_on], len(self.gain_by_seed)
        kind = "method" if seeds > 1 else "model"  # one seed cannot speak for a method
        ours, theirs = (f"the {kind} '{name}'" for name in (self.name, self.baseline))
        scope = f"against {' and '.join(self.against)}" if self.against else "to attack"
        opening = {
            "harder": f"{ours} is harder {scope} than {theirs}",
            "easier": f"{ours} is easier to attack than {theirs}",
            "not shown": f"it is not shown that {ours} is harder or easier to attack than {theirs}",
            "void": f"the warnings void the verdict on {ours} against {theirs}",
        }[self.outcome]
        if self.outcome == "not shown" and self.easier_classes:
            opening = f"{ours} is easier to attack than {theirs}{self.where_behind}"
        opening = (
            f"Over {seeds} seeds, {opening}" if seeds > 1 else opening[0].upper() + opening[1:]
        )
        changes = [
            f"{title} by {formatted(self.gains[stage], True)}"
            for stage, title in _TITLES.items()
            if stage in self.gains
        ]
        sentences = [
            f"{opening}. In points, with 95% intervals, it changes "
            f"{', '.join(changes[:-1])} and {changes[-1]}."
        ]
        title = _TITLES[self.rests_on]
        for label in self.easier_classes:
            change = formatted(self.class_gains[label][self.rests_on], True)
            sentences.append(f"In the class {shown(label)}, {title} changes by {change}.")
        is_open = self.outcome == "not shown" and not self.easier_classes
        if is_open and gain["low"] > 0 and _loses_worst_case(self.gains):
            sentences.append("It withstands more single edits, but is behind in the worst case.")
        elif is_open:
            bound = max(-gain["low"], gain["high"])
            sentences.append(f"Any difference in {title} is within {bound:.1f} points.")
        if self.hides_scores:
            fate = (
                "came from hiding the scores that they steer by, and vanishes in the worst case."
                if _lead_vanishes(self.gains, MARGIN)
                else "vanishes on the texts that were found against the other models, so the "
                "searches missed texts that fool it."
            )
            lead = self.gains[USUAL]["value"]
            sentences.append(f"Its lead of {lead:.1f} points under the usual searches {fate}")
        sentences += [
            f"The {kind} '{name}' was trained on the same kind of edits that judged it, so its "
            "figures need not carry over to other edits."
            for name in self.trained_on_the_edits
        ]
        if seeds > 1:
            by_seed = ", ".join(f"{gain:+.1f}" for gain in self.gain_by_seed)
            sentences.append(f"Seed by seed, {title} changes by {by_seed}.")
        return " ".join(sentences)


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
    if outcome in ("harder", "not shown") and (losing or _loses_worst_case(gains)):
        outcome = "not shown"
    elif outcome == "not shown" and reaches_of_seeds(by_seed)[0] < abs(gains[stage]["value"]) / 100:
        missing = examples_to_settle(by_seed, _LEAST_GAIN) - len(by_seed[0])
        more = min(missing, spare_rows) if 0 < missing <= _HOPE * spare_rows else None
    hides = WORST in gains and _lead_vanishes(gains, WORST)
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
    )


def loses_beyond_doubt(gain: Mapping[str, float]) -> bool:
    """A second test at 95% would make the gate fail equal models over once in twenty."""
    return gain["value"] + _FROM_95_TO_99 * (gain["high"] - gain["value"]) < 0


def _loses_worst_case(gains: Mapping[str, Mapping[str, float]]) -> bool:
    return WORST in gains and gains[WORST]["high"] < 0


def _lead_vanishes(gains: dict[str, dict[str, float]], stage: str) -> bool:
    usual, later = gains[USUAL], gains[stage]
    return usual["low"] > 0 and later["low"] <= 0 and later["value"] < usual["value"] / 2
