"""One attack on a sample of examples."""

import contextlib
import dataclasses
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy

from floodingx_ext._runs import Progress, versions
from floodingx_ext.data import Examples
from floodingx_ext.robustness._attack_folder import AttackFolder
from floodingx_ext.robustness._attacks import AttackSettings
from floodingx_ext.robustness._metrics import summarise
from floodingx_ext.robustness._targets import Targets
from floodingx_ext.robustness._textattack.library import textattack
from floodingx_ext.robustness._textattack.recipes import build_attack
from floodingx_ext.robustness._textattack.resources import Resources
from floodingx_ext.robustness._victim import Victim, output_indices
from floodingx_ext.robustness._warnings import warnings_on

_ROWS_TO_CHECK = 200


@dataclasses.dataclass(frozen=True)
class Campaign:
    victim: Victim
    targets: Targets
    settings: AttackSettings
    resources: Resources

    def run(self, count: int, output: Path, overwrite: bool = False) -> dict[str, Any]:
        """Attack those of ``count`` examples that ``output`` lacks, and return the result."""
        examples, victim = self.targets.examples, self.victim
        indices = output_indices(examples, victim, self.targets.label_map, self.targets.usual_order)
        order = list(range(len(examples)))
        random.Random(self.settings.seed).shuffle(order)  # so a larger count extends the sample
        rows = order[:count]
        _check_texts(examples, rows, self.targets.column)
        folder = AttackFolder(output)
        with folder.locked():
            records = folder.begin(self._describe(indices), overwrite)[: len(rows)]
            warnings = self._check_answers(order[:_ROWS_TO_CHECK], indices)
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
        examples = self.targets.examples
        return {
            "model": self.victim.name,
            "settings": {
                **self.settings.applicable(self.resources.paths),
                "column": self.targets.column + 1,
                "label_map": {label: self.victim.classes[i] for label, i in indices.items()},
            },
            "attacked_column": self.targets.column_name,
            "max_length": self.victim.max_length,
            "data": examples.describe(),
            "sha256": {"weights": self.victim.fingerprint(), "rows": examples.fingerprint()},
            "versions": versions("textattack", "nltk"),
        }

    def _check_answers(self, rows: list[int], indices: dict[str, int]) -> list[str]:
        examples = self.targets.examples
        truth, answers = [], []
        for batch in examples.batches_by_length(rows, 16):
            truth += [indices[examples.labels[row]] for row in batch]
            answers += self.victim.logits([examples.texts[row] for row in batch]).argmax(1).tolist()
        warnings = warnings_on(truth, answers, self.victim.classes)
        for warning in warnings:
            print(f"Warning: {warning}", file=sys.stderr)
        return warnings

    def _attack_row(self, attack: Any, row: int, label: int) -> dict[str, Any]:
        examples, column = self.targets.examples, self.targets.column
        texts, started = examples.texts[row], time.monotonic()
        self.victim.face(texts, column)
        try:
            result = attack_text(attack, texts[column], label, self.settings.seed)
        except (AssertionError, LookupError, ValueError) as error:
            raise ValueError(f"{examples.where(row)} could not be attacked: {error!r}") from error
        outcome = type(result).__name__.removesuffix("AttackResult")
        outcome = {"Successful": "succeeded"}.get(outcome, outcome.lower())
        if outcome == "failed" and result.num_queries == self.settings.query_budget:
            outcome = "exhausted"
        final = result.perturbed_result
        return {
            "row": examples.positions[row],
            "outcome": outcome,
            "label": self.victim.classes[label],
            "answer": self.victim.classes[final.output],
            "queries": result.num_queries,
            "original": texts[column],
            "adversarial": None if outcome == "skipped" else final.attacked_text.text,
            "other_text": texts[1 - column] if len(texts) == 2 else None,
            "seconds": round(time.monotonic() - started, 3),
        }


def attack_text(attack: Any, text: str, label: int, seed: int) -> Any:
    """Attack one text, so that its result does not depend on those before it."""
    attack.clear_cache()  # or the scores of a text would outlive the other half of its pair
    random.seed(f"{seed} {text}")
    numpy.random.seed(random.getrandbits(32))
    return attack.attack(text, label)


def _check_texts(examples: Examples, rows: list[int], column: int) -> None:
    marker = textattack.shared.AttackedText.SPLIT_TOKEN
    for row in rows:
        if marker in examples.texts[row][column]:
            raise ValueError(f"{examples.where(row)} holds {marker}, where TextAttack cuts a text.")
