"""One attack on a sample of examples."""

import contextlib
import dataclasses
import random
import sys
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy

from floodingx_ext._runs import Progress, versions
from floodingx_ext.data import Examples
from floodingx_ext.robustness._attack_folder import AttackFolder
from floodingx_ext.robustness._attacks import AttackSettings
from floodingx_ext.robustness._metrics import summarise
from floodingx_ext.robustness._targets import BOTH, Targets
from floodingx_ext.robustness._textattack.library import textattack, tuned
from floodingx_ext.robustness._textattack.recipes import build_attack
from floodingx_ext.robustness._textattack.resources import Resources
from floodingx_ext.robustness._victim import Victim, output_indices
from floodingx_ext.robustness._warnings import warnings_on

_ROWS_TO_CHECK = (200, 1000)  # a warning on the first must hold on the second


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
        order = self.targets.order(self.settings.seed, self.settings.shuffle)
        rows = order[:count]
        _check_texts(examples, rows, self.targets.column)
        folder = AttackFolder(output)
        with folder.locked(), tuned(self.resources.paths.nltk_data):
            records = folder.begin(self._describe(indices), overwrite)[: len(rows)]
            warnings = self._check_answers(self.targets.order(self.settings.seed, True), indices)
            attack = build_attack(self.settings, victim, self.resources)
            with contextlib.closing(Progress(len(rows), len(records), True, "example")) as progress:
                if records:
                    progress.say(f"{len(records)} of {len(rows)} examples are already done.")
                for row in rows[len(records) :]:
                    records.append(self._attack_row(attack, row, indices[examples.labels[row]]))
                    folder.add(records[-1])
                    progress.advance()
            seconds = round(sum(record["seconds"] for record in records), 3)
            result = {**summarise(records), "seconds": seconds, "warnings": warnings}
            folder.finish(records, result)
        return result

    def _describe(self, indices: dict[str, int]) -> dict[str, Any]:
        examples, column = self.targets.examples, self.targets.column
        return {
            "model": self.victim.name,
            "settings": {
                **self.settings.applicable(self.resources.paths),
                "column": BOTH if column is None else column + 1,
                "label_map": {
                    examples.as_stored(label): self.victim.classes[i]
                    for label, i in indices.items()
                },
            },
            "attacked_column": self.targets.column_name,
            "max_length": self.victim.max_length,
            "data": examples.describe(),
            "sha256": {"weights": self.victim.fingerprint, "rows": examples.fingerprint()},
            "versions": versions("textattack", "nltk"),
        }

    def _check_answers(self, rows: list[int], indices: dict[str, int]) -> list[str]:
        examples = self.targets.examples
        for count in _ROWS_TO_CHECK:
            chosen = examples.take(rows[:count])
            answers = self.victim.logits_of_many(chosen.texts).argmax(1).tolist()
            truth = [indices[label] for label in chosen.labels]
            if not (warnings := warnings_on(truth, answers, self.victim.classes)):
                break
        for warning in set(warnings) - self.victim.warnings_given:
            print(f"Warning: {warning}", file=sys.stderr)
        self.victim.warnings_given.update(warnings)
        return warnings

    def _attack_row(self, attack: Any, row: int, label: int) -> dict[str, Any]:
        examples, column = self.targets.examples, self.targets.column
        texts, started = examples.texts[row], time.monotonic()
        self.victim.set_row(texts, column)
        attacked = texts if column is None else texts[column : column + 1]
        try:
            result = attack_text(attack, attacked, label, self.settings.seed)
        except (AssertionError, LookupError, ValueError) as error:
            raise ValueError(f"{examples.where(row)} could not be attacked: {error!r}") from error
        outcome = type(result).__name__.removesuffix("AttackResult")
        outcome = {"Successful": "succeeded"}.get(outcome, outcome.lower())
        if outcome == "failed" and result.num_queries == self.settings.query_budget:
            outcome = "exhausted"
        final = result.perturbed_result
        record = {
            "row": examples.positions[row],
            "outcome": outcome,
            "label": self.victim.classes[label],
            "answer": self.victim.classes[final.output],
            "queries": result.num_queries,
            "original": "\n".join(attacked),
            "adversarial": None if outcome == "skipped" else final.attacked_text.text,
            "other_text": texts[1 - column] if column is not None and len(texts) == 2 else None,
            "seconds": round(time.monotonic() - started, 3),
        }
        if column is None:
            record["adversarial_texts"] = list(final.attacked_text.tokenizer_input)
        return record


def attack_text(attack: Any, texts: tuple[str, ...], label: int, seed: int) -> Any:
    """Attack one text or a pair, so that its result does not depend on those before it."""
    attack.clear_cache()  # or the scores of a text would outlive the other half of its pair
    random.seed(" ".join([str(seed), *texts]))
    numpy.random.seed(random.getrandbits(32))
    return attack.attack(OrderedDict(zip(("text", "text_pair"), texts, strict=False)), label)


def _check_texts(examples: Examples, rows: list[int], column: int | None) -> None:
    marker = textattack.shared.AttackedText.SPLIT_TOKEN
    for row in rows:
        texts = examples.texts[row]
        if marker in (" ".join(texts) if column is None else texts[column]):
            raise ValueError(f"{examples.where(row)} holds {marker}, where TextAttack cuts a text.")
