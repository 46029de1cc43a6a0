"""One attack on a sample of examples, into a folder of its own."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from floodingx_ext import _edits
from floodingx_ext._runs import Progress, versions
from floodingx_ext.robustness._attacks.exact import EveryEdit
from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT, AttackSettings
from floodingx_ext.robustness._attacks.outcomes import Example, Outcome
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._attacks.targets import BOTH, Targets
from floodingx_ext.robustness._judging.attacked import (
    TRAINED_ON_ITS_EDITS,
    AttackedModel,
    StoredAttack,
)
from floodingx_ext.robustness._judging.classes import class_figures
from floodingx_ext.robustness._judging.metrics import summarise
from floodingx_ext.robustness._victims.victim import Victim, output_indices
from floodingx_ext.robustness._victims.warnings import warnings_on

if TYPE_CHECKING:
    from floodingx_ext.robustness._attacks.textattack import Search

_ROWS_TO_CHECK = (200, 1000)  # a warning on the first must hold on the second
_LEAST_SHARE_WITH_EDITS = 0.25
_SATURATED = 1 - 1e-6


def _attacker(
    settings: AttackSettings, resources: Resources, targets: Targets
) -> "EveryEdit | Search":
    if settings.attack in EXACT:
        return EveryEdit(settings.attack, resources, targets.column)
    from floodingx_ext.robustness._attacks.textattack import Search

    return Search(settings, resources, targets.column)


def attacks_for(
    victim: Victim, attacks: Sequence[AttackSettings], are_given: bool
) -> tuple[list[AttackSettings], list[str]]:
    """Leave out the searches for a model that gives no scores, and return a note on that."""
    exact = [settings for settings in attacks if settings.attack in EXACT]
    if victim.has_scores or len(exact) == len(attacks):
        return list(attacks), []
    cause = f"{victim.name} gives labels, and a search needs scores to steer by"
    if are_given or not exact:
        raise ValueError(f"{cause}. Choose among the exact attacks: {', '.join(EXACT)}.")
    return exact, [f"No search ran, because {cause}."]


def why_no_figure(settings: AttackSettings, resources: Resources, targets: Targets) -> str | None:
    """Where an attack finds nothing to edit, any model would seem to withstand it."""
    attacker = _attacker(settings, resources, targets)
    rows = targets.order(0, True)[: _ROWS_TO_CHECK[0]]
    enough = max(int(_LEAST_SHARE_WITH_EDITS * len(rows)), 1)
    editable = (row for row in rows if attacker.can_edit(targets.examples.texts[row]))
    if (found := len(list(itertools.islice(editable, enough)))) == enough:
        return None
    return (
        f"{ATTACKS[settings.attack].title} gives no figure: in {len(rows) - found} of {len(rows)} "
        "texts, it finds no word to edit. Synonyms exist for English only."
    )


def with_figures(
    attacks: Sequence[AttackSettings], resources: Resources, targets: Targets
) -> tuple[list[AttackSettings], list[str]]:
    """Return the attacks that apply to these texts, and why the others do not."""
    usual = [dataclasses.replace(a, attack=ATTACKS[a.attack].twin_of or a.attack) for a in attacks]
    causes = [why_no_figure(attack, resources, targets) for attack in usual]
    notes = list(dict.fromkeys(filter(None, causes)))
    if all(causes):
        raise ValueError(" ".join(notes))
    return [attack for attack, cause in zip(attacks, causes, strict=True) if not cause], notes


@dataclasses.dataclass(frozen=True)
class AttackRun:
    victim: Victim
    targets: Targets
    settings: AttackSettings
    resources: Resources

    def run(self, count: int, output: Path, overwrite: bool = False) -> dict[str, Any]:
        """Attack those of ``count`` examples that ``output`` lacks, and return the result."""
        examples, victim = self.targets.examples, self.victim
        indices = output_indices(examples, victim, self.targets.label_map, self.targets.usual_order)
        sample = self.targets.sample([self.settings], count)
        rows = sample.rows + sample.extra
        attacker = _attacker(self.settings, self.resources, self.targets)
        folder = AttackFolder(output)
        with folder.locked():
            description = self._describe(indices)
            warnings, notes = self._check_answers(indices)  # a model that fails replaces nothing
            stored = folder.begin(description, overwrite)
            if not self.targets.are_of_their_rows(stored):
                folder.refuse_other_run({}, {}, ["its rows are numbered differently"])
            done = {record["row"]: record for record in stored}
            due = [row for row in rows if examples.positions[row] not in done]
            for record in self._attack(attacker, due, len(rows), indices):
                folder.add(record)
                done[record["row"]] = record
            records = [done.pop(examples.positions[row]) for row in rows]
            if cut := sum(victim.seen_part(t) != t for t in examples.take(rows).texts):
                limit = victim.scorer.max_length
                notes.append(f"The model sees only the first {limit} tokens of {cut} of the texts.")
            if victim.edit_kind in ATTACKS[self.settings.attack].edits:
                notes.append(TRAINED_ON_ITS_EDITS)
            counted, extra = records[: len(sample.rows)], records[len(sample.rows) :]
            name, labels = self.settings.attack, examples.take(rows).labels
            model = AttackedModel("", {name: StoredAttack(records, description, warnings)})
            result = {
                **summarise(counted),
                "extra_examples": len(extra),
                "classes": class_figures([model], name, labels),
                "seconds": round(sum(record["seconds"] for record in records), 3),
                "warnings": warnings,
                "notes": notes,
                "edit_set": _edits.VERSION,
            }
            folder.finish(records, result, unused=list(done.values()))
        return result

    def _attack(
        self, attacker: "EveryEdit | Search", due: list[int], total: int, indices: dict[str, int]
    ) -> Iterator[dict[str, Any]]:
        examples, done = self.targets.examples, total - len(due)
        given = [
            Example(examples.texts[r], indices[examples.labels[r]], examples.where(r)) for r in due
        ]
        with contextlib.closing(Progress(total, done, True, "example")) as progress:
            if done:
                progress.say(f"{done} of {total} examples are already done.")
            with contextlib.closing(attacker.attack(self.victim, given)) as outcomes:
                for row, example, outcome in zip(due, given, outcomes, strict=False):
                    yield self._record(row, example, outcome)
                    done += 1
                    if outcome.ends_its_batch:  # or one example would bear the batch's time
                        progress.advance_to(done)

    def _describe(self, indices: dict[str, int]) -> dict[str, Any]:
        examples, column = self.targets.examples, self.targets.column
        settings = self.settings.applicable(self.resources.paths)
        if self.settings.attack == "one-synonym":  # another WordNet would give another set
            settings["wordnet"] = self.resources["wordnet"].fingerprint
        return {
            "model": self.victim.name,
            "settings": {
                **settings,
                "edit_set": _edits.VERSION,
                "column": BOTH if column is None else column + 1,
                "label_map": {
                    examples.as_stored(label): self.victim.classes[i]
                    for label, i in indices.items()
                },
            },
            "attacked_column": self.targets.column_name,
            "max_length": self.victim.scorer.max_length,
            "data": examples.describe(),
            "sha256": {"weights": self.victim.scorer.fingerprint, "rows": examples.fingerprint()},
            "versions": versions(*() if self.settings.attack in EXACT else ("textattack", "nltk")),
            "traits": {"classes": self.victim.classes, **getattr(self.victim.scorer, "traits", {})},
        }

    def _check_answers(self, indices: dict[str, int]) -> tuple[list[str], list[str]]:
        """Return the warnings that make the figures say nothing, and lesser notes."""
        rows = self.targets.order(self.settings.seed, True)
        for count in _ROWS_TO_CHECK:
            chosen = self.targets.examples.take(rows[:count])
            logits = self.victim.remembered(chosen.texts)
            truth = [indices[label] for label in chosen.labels]
            if not (warnings := warnings_on(truth, logits.argmax(1).tolist(), self.victim.classes)):
                break
        for warning in set(warnings) - self.victim.warnings_given:
            print(f"Warning: {warning}", file=sys.stderr)
        self.victim.warnings_given.update(warnings)
        name = self.settings.attack
        if (
            name in EXACT
            or ATTACKS[name].twin_of
            or logits.softmax(1).amax(1).median() < _SATURATED
        ):
            return warnings, []
        return warnings, [
            "Warning: Most of the model's probabilities round to 0 or 1, which leaves this search "
            f"nothing to steer by. Trust the exact attacks and {name}-margin instead."
        ]

    def _record(self, row: int, example: Example, outcome: Outcome) -> dict[str, Any]:
        column = self.targets.column
        attacked = slice(None) if column is None else slice(column, column + 1)
        record = {
            "row": self.targets.examples.positions[row],
            "outcome": outcome.name,
            "label": self.victim.classes[example.label],
            "answer": self.victim.classes[outcome.answer],
            "queries": outcome.queries,
            "original": "\n".join(outcome.original[attacked]),
            "adversarial": outcome.adversarial and "\n".join(outcome.adversarial[attacked]),
            "other_text": example.texts[1 - column]
            if column is not None and len(example.texts) == 2
            else None,
            "seconds": round(outcome.seconds, 3),
        }
        if column is None:
            record["adversarial_texts"] = list(outcome.adversarial or outcome.original)
        return record
