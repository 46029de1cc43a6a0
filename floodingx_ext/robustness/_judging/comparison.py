"""How one model fares against another, in figures and in words."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from floodingx_ext.data import shown
from floodingx_ext.robustness._judging.attacked import (
    CLEAN,
    EVERY_EDIT,
    MARGIN,
    USUAL,
    WORST,
)
from floodingx_ext.robustness._judging.metrics import (
    formatted,
)

_FROM_95_TO_99 = 1.31  # how much wider a 99% interval is
_TITLES = {EVERY_EDIT: "exact accuracy", WORST: "worst-case accuracy", CLEAN: "clean accuracy"}

Outcome = Literal["harder", "easier", "not shown", "void"]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How the model ``name`` fares against ``baseline``.

    ``gains`` holds a ``value`` in points with its paired 95% interval from ``low`` to ``high``, for
    ``"clean"``, each attack, ``"exact"``, ``"usual"``, ``"margin"`` and ``"worst"``. The outcome
    ``rests_on`` ``"exact"``, or on ``"worst"`` if no exact attack ran. ``hides_scores`` says that
    the worst case takes most of a clear gain under the usual searches. ``trained_on_the_edits``
    names those of the two that were trained on the kind of edits that judged them.

    ``class_gains`` holds the clean and the deciding gain of each class, and ``easier_classes``
    names those that clearly lose. Where a model is harder only ``against`` some edits, such as
    ``"typos"``, that lists them. ``too_few`` says whether "seeds" or "examples" hide a difference.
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
    too_few: str | None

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
        return f"{self.headline} {self.details}"

    @property
    def headline(self) -> str:
        seeds = len(self.gain_by_seed)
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
        causes = {
            "seeds": f" The examples show a difference, but {seeds} seeds are too few to be sure.",
            "examples": " There are too few examples to show any but a large difference.",
        }
        return f"{opening}.{causes.get(self.too_few or '', '')}"

    @property
    def details(self) -> str:
        gain = self.gains[self.rests_on]
        changes = [
            f"{title} by {formatted(self.gains[stage], True)}"
            for stage, title in _TITLES.items()
            if stage in self.gains
        ]
        sentences = [
            f"In points, with 95% intervals, '{self.name}' changes "
            f"{', '.join(changes[:-1])} and {changes[-1]}."
        ]
        title = _TITLES[self.rests_on]
        for label in self.easier_classes:
            change = formatted(self.class_gains[label][self.rests_on], True)
            sentences.append(f"In the class {shown(label)}, {title} changes by {change}.")
        is_open = self.outcome == "not shown" and not self.easier_classes
        if is_open and gain["low"] > 0 and loses_worst_case(self.gains):
            sentences.append("It withstands more single edits, but is behind in the worst case.")
        elif is_open:
            bound = max(-gain["low"], gain["high"])
            sentences.append(f"Any difference in {title} is within {bound:.1f} points.")
        if self.hides_scores:
            lead, rest = (self.gains[stage]["value"] for stage in (USUAL, WORST))
            sentences += [
                f"Its lead of {lead:.1f} points under the usual searches falls to {rest:.1f} in "
                "the worst case.",
                "Most of that lead came from hiding the scores that the searches steer by."
                if loses_most_of_lead(self.gains, MARGIN)
                else "The searches missed texts that fool it, and found them against other models.",
            ]
        sentences += [
            f"'{name}' was trained on the same kind of edits that judged it, so its "
            "figures need not carry over to other edits."
            for name in self.trained_on_the_edits
        ]
        if self.gain_by_seed[1:]:
            by_seed = ", ".join(f"{gain:+.1f}" for gain in self.gain_by_seed)
            sentences.append(f"Seed by seed, {title} changes by {by_seed}.")
        return " ".join(sentences)


def loses_beyond_doubt(gain: Mapping[str, float]) -> bool:
    """A second test at 95% would make the gate fail equal models over once in twenty."""
    return gain["value"] + _FROM_95_TO_99 * (gain["high"] - gain["value"]) < 0


def loses_worst_case(gains: Mapping[str, Mapping[str, float]]) -> bool:
    return WORST in gains and gains[WORST]["high"] < 0


def loses_most_of_lead(gains: dict[str, dict[str, float]], stage: str) -> bool:
    usual, later = gains[USUAL], gains[stage]
    return usual["low"] > 0 and later["low"] <= 0 and later["value"] < usual["value"] / 2
