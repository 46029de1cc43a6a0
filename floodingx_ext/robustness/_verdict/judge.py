"""From the trials of two models, or of two methods seed by seed, to a verdict."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from floodingx_ext.robustness._metrics import examples_to_settle, paired_difference
from floodingx_ext.robustness._table import unequal_settings
from floodingx_ext.robustness._verdict.trials import CLEAN, MARGIN, USUAL, WORST, Trial

_LEAST_GAIN = 0.01  # a smaller difference is not worth more examples

Outcome = Literal["harder", "easier", "not shown", "void"]


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    trials: Sequence[Trial]  # one for each seed
    seeds: Sequence[int] = ()  # of training, if the comparison did that

    def flaws(self) -> list[str]:
        names = [f"{self.name}, seed {seed}" for seed in self.seeds] or [self.name]
        return [f"{n}: {flaw}" for n, t in zip(names, self.trials, strict=True) for flaw in t.flaws]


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
            f"{opening}: worst-case accuracy changes by {_points(worst)}, and clean accuracy by "
            f"{_points(clean)}."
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


def judge(contender: Contender, baseline: Contender) -> Comparison:
    pairs = list(zip(contender.trials, baseline.trials, strict=True))
    differences = {
        stage: [
            [a - b for a, b in zip(ours.right[stage], theirs.right[stage], strict=True)]
            for ours, theirs in pairs
        ]
        for stage in pairs[0][0].right
    }
    gains = {stage: paired_difference(by_seed) for stage, by_seed in differences.items()}
    by_seed = [100 * sum(found) / len(found) for found in differences[WORST]]
    warnings = baseline.flaws() + contender.flaws()
    for ours, theirs in pairs:
        if ours.run and theirs.run:
            warnings += [f"{contender.name}: {t}" for t in unequal_settings(ours.run, theirs.run)]
    worst = gains[WORST]
    outcome: Outcome = "not shown"
    if warnings:
        outcome = "void"
    elif worst["low"] > 0 and min(by_seed) > 0:
        outcome = "harder"
    elif worst["high"] < 0 and max(by_seed) < 0:
        outcome = "easier"
    more = None
    if outcome == "not shown" and not _excludes_zero(worst):
        missing = examples_to_settle(differences[WORST], _LEAST_GAIN) - len(differences[WORST][0])
        more = int(float(f"{missing:.2g}")) if missing > 0 else None
    hides = _lead_vanishes(gains, WORST)
    warnings = list(dict.fromkeys(warnings))
    return Comparison(contender.name, baseline.name, outcome, gains, by_seed, hides, more, warnings)


def _lead_vanishes(gains: dict[str, dict[str, float]], stage: str) -> bool:
    usual, later = gains[USUAL], gains[stage]
    return usual["low"] > 0 and later["low"] <= 0 and later["value"] < usual["value"] / 2


def _excludes_zero(gain: dict[str, float]) -> bool:
    return gain["low"] > 0 or gain["high"] < 0


def _points(gain: dict[str, float]) -> str:
    return "{value:+.1f} points (95% interval {low:+.1f} to {high:+.1f})".format(**gain)
