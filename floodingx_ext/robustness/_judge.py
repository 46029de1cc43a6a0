"""Judges one model against another, or one method against another seed by seed.

Two models mostly fail on the same examples, so they are compared example by example.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from floodingx_ext._options import flag
from floodingx_ext.finetune import SHARED_SETTINGS
from floodingx_ext.robustness._attacked import CLEAN, MARGIN, USUAL, WORST, AttackedModel
from floodingx_ext.robustness._metrics import examples_to_settle, formatted, paired_difference

_LEAST_GAIN = 0.01  # a smaller difference is not worth more examples

Outcome = Literal["harder", "easier", "not shown", "void"]
Pair = tuple[AttackedModel, AttackedModel]  # a model, and its baseline of the same seed


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How the model ``name`` fares against ``baseline``.

    ``gains`` holds a ``value`` in points with its paired 95% interval from ``low`` to ``high``, for
    ``"clean"``, each attack, ``"usual"``, ``"margin"`` and ``"worst"``. The outcome rests on the
    last. ``hides_scores`` says that a gain under the usual attacks vanished in the worst case.
    """

    name: str
    baseline: str
    outcome: Outcome
    gains: dict[str, dict[str, float]]
    gain_by_seed: list[float]
    hides_scores: bool
    more_examples: int | None
    warnings: list[str]

    def __str__(self) -> str:
        worst, clean = self.gains[WORST], self.gains[CLEAN]
        opening = {
            "harder": f"{self.name} is harder to attack than {self.baseline}",
            "easier": f"{self.name} is easier to attack than {self.baseline}",
            "not shown": f"It is not shown that {self.name} is harder or easier to attack than "
            f"{self.baseline}",
            "void": f"The warnings void the verdict on {self.name} against {self.baseline}",
        }[self.outcome]
        sentences = [
            f"{opening}. In points, with 95% intervals, worst-case accuracy changes by "
            f"{formatted(worst, True)}, and clean accuracy by {formatted(clean, True)}."
        ]
        if self.hides_scores:
            fate = (
                "came from hiding the scores that they steer by, and vanishes in the worst case."
                if _lead_vanishes(self.gains, MARGIN)
                else "vanishes on the texts that were found against the other models, so the "
                "attacks missed texts that fool it."
            )
            lead = self.gains[USUAL]["value"]
            sentences.append(f"Its lead of {lead:.1f} points under the usual attacks {fate}")
        if len(self.gain_by_seed) > 1:
            by_seed = ", ".join(f"{gain:+.1f}" for gain in self.gain_by_seed)
            sentences.append(f"Seed by seed, worst-case accuracy changes by {by_seed}.")
        if self.more_examples:
            size = max(abs(worst["value"]), 100 * _LEAST_GAIN)
            sentences.append(
                f"About {self.more_examples:,} more examples would settle a difference of "
                f"{size:.1f} points."
            )
        elif self.outcome == "not shown" and _excludes_zero(worst):
            sentences.append("The seeds disagree, so more seeds would help, not more examples.")
        return " ".join(sentences)


def objections(ours: AttackedModel, theirs: AttackedModel) -> list[str]:
    """Return why the difference between the two need not come from their methods."""
    unequal = []
    if (one := ours.description) and (other := theirs.description):
        unequal = [
            f"{flag(name)} is {one['settings'][name]} against {other['settings'][name]}"
            for name in SHARED_SETTINGS
            if one["settings"][name] != other["settings"][name]
        ]
        if one["data"]["train"]["sha256"] != other["data"]["train"]["sha256"]:
            unequal.append("the training rows differ")
    remark = f"{ours.title}: The settings are unequal: {'; '.join(unequal)}."
    return [*theirs.flaws, *ours.flaws, *[remark] * bool(unequal)]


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


def judge(name: str, baseline: str, pairs: Sequence[Pair]) -> Comparison:
    by_stage = {stage: differences(pairs, stage) for stage in pairs[0][0].right}
    gains = {stage: paired_difference(by_seed) for stage, by_seed in by_stage.items()}
    by_seed = [100 * sum(found) / len(found) for found in by_stage[WORST]]
    warnings = list(dict.fromkeys(text for pair in pairs for text in objections(*pair)))
    worst = gains[WORST]
    outcome = outcome_of(by_stage[WORST], bool(warnings))
    more = None
    if outcome == "not shown" and not _excludes_zero(worst):
        missing = examples_to_settle(by_stage[WORST], _LEAST_GAIN) - len(by_stage[WORST][0])
        more = int(float(f"{missing:.2g}")) if missing > 0 else None
    hides = _lead_vanishes(gains, WORST)
    return Comparison(name, baseline, outcome, gains, by_seed, hides, more, warnings)


def _lead_vanishes(gains: dict[str, dict[str, float]], stage: str) -> bool:
    usual, later = gains[USUAL], gains[stage]
    return usual["low"] > 0 and later["low"] <= 0 and later["value"] < usual["value"] / 2


def _excludes_zero(gain: dict[str, float]) -> bool:
    return gain["low"] > 0 or gain["high"] < 0
