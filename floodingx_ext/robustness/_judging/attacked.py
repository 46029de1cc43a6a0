"""A model with all that its attacks found, as ``table`` and ``compare`` read it from its folder."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT
from floodingx_ext.robustness._attacks.outcomes import Texts
from floodingx_ext.robustness._judging.metrics import RIGHT_AFTER, RIGHT_BEFORE

CLEAN, EVERY_EDIT, USUAL, MARGIN, WORST = "clean", "exact", "usual", "margin", "worst"
STAGE_TITLES = {
    EVERY_EDIT: "Exact accuracy",
    WORST: "Worst-case accuracy",
    CLEAN: "Clean accuracy",
    USUAL: "Survives all usual searches",
    MARGIN: "Survives those by margin too",
}
TRAINED_ON_ITS_EDITS = "The model was trained on the kind of edits that this attack makes."
NOT_FLOODED = "Flooding never reversed a step, so this run equals plain training."


@dataclasses.dataclass(frozen=True)
class StoredAttack:
    records: list[dict[str, Any]]
    description: dict[str, Any]
    warnings: list[str]
    notes: Sequence[str] = ()
    extra_records: Sequence[dict[str, Any]] = ()  # of classes with few rows in the sample

    def has_conditions_of(self, other: "StoredAttack") -> bool:
        """Pieces of a table may have been run on other rows, or with another query budget."""
        ours, theirs = self.description, other.description
        same_rows: bool = ours["sha256"]["rows"] == theirs["sha256"]["rows"]
        pairs = zip(self.records, other.records, strict=False)
        same_rows &= all(one["row"] == another["row"] for one, another in pairs)
        return same_rows and ours["settings"] == theirs["settings"]


@dataclasses.dataclass(frozen=True)
class AttackedModel:
    title: str
    attacks: dict[str, StoredAttack]
    description: dict[str, Any] | None = None  # of its training, if train did that
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    reversed_steps: int = 0
    lowest_loss: float = 0
    # By example, the searched texts that turn its answer, once it has met other models' too.
    fooling: Mapping[int, Sequence[Texts]] | None = None
    stands_for_its_method: bool = True  # a given model is judged as it is

    @property
    def was_not_flooded(self) -> bool:
        return "flood_level" in self.result and not self.reversed_steps

    @property
    def flaws(self) -> list[str]:
        """The reasons why its figures say nothing about its method."""
        found = [text for attack in self.attacks.values() for text in attack.warnings]
        if self.was_not_flooded and self.stands_for_its_method:
            found.insert(0, NOT_FLOODED)
        return [f"{self.title}: {text}" for text in dict.fromkeys(found)]

    @property
    def knows_the_edits(self) -> bool:
        return any(TRAINED_ON_ITS_EDITS in attack.notes for attack in self.attacks.values())

    @property
    def deciding_stage(self) -> str:
        return EVERY_EDIT if self.attacks.keys() & EXACT.keys() else WORST

    @property
    def searches(self) -> dict[str, StoredAttack]:
        return {name: attack for name, attack in self.attacks.items() if name not in EXACT}

    @functools.cached_property
    def with_extra_rows(self) -> "AttackedModel":
        """Only the exact attacks meet the extra rows, so this drops the searches if any ran."""
        exact = {
            name: dataclasses.replace(attack, records=[*attack.records, *attack.extra_records])
            for name, attack in self.attacks.items()
            if name in EXACT
        }
        return dataclasses.replace(self, attacks=exact or self.attacks)

    @functools.cached_property
    def right(self) -> dict[str, list[bool]]:
        """Whether each example's answer is right, by attack and by stage."""

        def after(names: Iterable[str], outcomes: Sequence[str] = RIGHT_AFTER) -> list[bool]:
            by_example = zip(*(self.attacks[name].records for name in names), strict=False)
            return [all(record["outcome"] in outcomes for record in found) for found in by_example]

        longest = max(self.attacks, key=lambda name: len(self.attacks[name].records))
        right = {CLEAN: after([longest], RIGHT_BEFORE), **{n: after([n]) for n in self.attacks}}
        if exact := [name for name in self.attacks if name in EXACT]:
            right[EVERY_EDIT] = after(exact)
        if self.searches and self.fooling is not None:
            right[USUAL] = after(name for name in self.searches if not ATTACKS[name].twin_of)
            right[MARGIN] = after(self.searches)
            right[WORST] = [ok and i not in self.fooling for i, ok in enumerate(right[MARGIN])]
        return right
