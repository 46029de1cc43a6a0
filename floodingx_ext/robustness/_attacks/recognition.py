"""Tells whether the records in an attack's folder are those of the model at hand."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from floodingx_ext import _edits
from floodingx_ext.robustness._attacks.outcomes import Example, Outcome, Texts
from floodingx_ext.robustness._attacks.targets import Targets
from floodingx_ext.robustness._victims.callables import sample_of
from floodingx_ext.robustness._victims.victim import Victim

Record = Mapping[str, Any]

_PROBED_ROWS, _TYPOS_PER_ROW, _PROBED_CHARACTERS = 16, 3, 4000
_SINGLE_PRECISION = 1e-4
_LEAST_SHARE_OF_FELT_TYPOS = 0.75


def probe_of(victim: Victim, targets: Targets) -> dict[str, Any]:
    """Return the scores on a few rows and their typos, with the texts, so as to ask again."""
    all_rows, column = targets.examples.texts, targets.column or 0
    longest = max(all_rows, key=lambda texts: sum(map(len, texts)))
    rows: list[Texts] = []
    typo_and_original = []
    for whole in dict.fromkeys([longest, *sample_of(all_rows, _PROBED_ROWS)]):
        texts, original = tuple(text[:_PROBED_CHARACTERS] for text in whole), len(rows)
        rows.append(texts)
        typos = _edits.typos(texts[column])
        for typo in typos[:: len(typos) // _TYPOS_PER_ROW + 1]:
            typo_and_original.append((len(rows), original))
            rows.append((*texts[:column], typo.apply(texts[column]), *texts[column + 1 :]))
    logits = victim.remembered(rows).double()
    felt = sum(_drift(logits[typo], logits[original]) > 0 for typo, original in typo_and_original)
    return {
        # Where most words move the scores, a change to the model moves those of most texts. A
        # rule that gains a word, or any model that gives only labels, changes on few.
        "shows_changes": felt > _LEAST_SHARE_OF_FELT_TYPOS * len(typo_and_original),
        "texts": rows,
        "scores": logits.round(decimals=6).tolist(),
    }


def _drift(logits: torch.Tensor, others: torch.Tensor) -> float:
    """Return the largest difference that is not rounding, relative to the largest logit."""
    apart = ~torch.isclose(logits, others, rtol=_SINGLE_PRECISION, atol=_SINGLE_PRECISION)
    scale = others.abs().amax(-1, keepdim=True).clamp(min=1)
    return float(((logits - others).abs() * apart / scale).max())


@dataclasses.dataclass(frozen=True)
class Recognition:
    victim: Victim
    targets: Targets
    attack: Callable[[Victim, Sequence[Example]], Generator[Outcome, None, None]]

    def differences(self, stored: Mapping[str, Any], records: Sequence[Record]) -> list[str]:
        """Compare from the cheapest evidence to the dearest, until one of them settles it."""
        if differences := self._other_parts(stored):
            return differences
        rows = {position: row for row, position in enumerate(self.targets.examples.positions)}
        if not all(self._is_of_row(record, rows.get(record["row"])) for record in records):
            return ["its rows are numbered differently"]
        by_row = {rows[record["row"]]: record for record in records}
        scorer, probe = self.victim.scorer, stored.get("probe")
        drift = 0.0
        if probe:
            logits = self.victim.remembered([tuple(texts) for texts in probe["texts"]]).double()
            earlier = torch.tensor(probe["scores"], dtype=torch.float64)
            drift = _drift(logits, earlier)
            # Rounding moves the logarithm of a function's tiny probability by any amount.
            is_visible = (logits.softmax(1) - earlier.softmax(1)).abs().max() > scorer.rounding
            if drift > scorer.rounding and (is_visible or scorer.fingerprint):
                return ["its model answers a sample of texts differently"]
        shortfall = self._shortfall_of_stored_answers(by_row)
        if shortfall is not None and shortfall > scorer.rounding:
            return ["its model answers the stored texts differently"]
        is_rounded_otherwise = drift > 0 or shortfall is not None
        if scorer.fingerprint and stored["sha256"]["weights"]:
            return []
        if probe and probe["shows_changes"] and not is_rounded_otherwise:
            return []
        return self._other_outcomes(by_row, compare_queries=not is_rounded_otherwise)

    def _other_parts(self, stored: Mapping[str, Any]) -> list[str]:
        scorer, differences = self.victim.scorer, []
        weights = scorer.fingerprint if "probe" in stored else scorer.fingerprint_without_probe
        if weights and stored["sha256"]["weights"] not in (None, weights):
            differences.append("its weights differ")
        if (limit := stored.get("max_length", scorer.max_length)) != scorer.max_length:
            differences.append(f"its model's length limit is {limit}, not {scorer.max_length}")
        return differences + [
            f"its model differs in its {name}"
            for name, value in self.victim.traits.items()
            if stored.get("traits", {}).get(name, value) != value
        ]

    def _is_of_row(self, record: Record, row: int | None) -> bool:
        if row is None:
            return False
        text = self.targets.examples.texts[row][self.targets.column or 0]
        return text.startswith(record["original"].partition("\n")[0])

    def _shortfall_of_stored_answers(self, by_row: Mapping[int, Record]) -> float | None:
        """Return how far a stored answer now lies behind the best, or None if each is the best."""
        asked = [pair for item in by_row.items() for pair in self._stored_answers(*item)]
        classes, shortfalls = self.victim.classes, []
        all_logits = self.victim.logits([texts for texts, _ in asked])
        for (_, answer), logits in zip(asked, all_logits, strict=True):
            if classes[int(logits.argmax())] != answer:
                own = logits[classes.index(answer)] if answer in classes else -torch.inf
                shortfalls.append(float((logits.max() - own) / logits.abs().max().clamp(min=1)))
        return max(shortfalls, default=None)

    def _stored_answers(self, row: int, record: Record) -> Iterator[tuple[Texts, str]]:
        texts, column = self.targets.examples.texts[row], self.targets.column
        # A search stores a text as far as the model saw it.
        if column is not None:
            texts = (*texts[:column], record["original"], *texts[column + 1 :])
        elif record["original"] != "\n".join(texts):
            texts = self.victim.seen_part(texts)
        yield texts, record["answer" if record["outcome"] == "skipped" else "label"]
        if record["outcome"] == "succeeded":
            yield self.targets.edited_texts(row, record), record["answer"]

    def _other_outcomes(self, by_row: Mapping[int, Record], compare_queries: bool) -> list[str]:
        """That an example survives every edit can only be shown by trying every edit."""
        print(
            f"A sample cannot show that {self.victim.name} is unchanged, so the {len(by_row)} "
            "stored examples are checked by attacking them again.",
            file=sys.stderr,
        )
        examples, classes = self.targets.examples, self.victim.classes
        given = [
            Example(examples.texts[row], classes.index(record["label"]), examples.where(row))
            for row, record in by_row.items()
        ]
        with contextlib.closing(self.attack(self.victim, given)) as outcomes:
            for example, record, outcome in zip(given, by_row.values(), outcomes, strict=True):
                has_other_queries = compare_queries and outcome.queries != record["queries"]
                if outcome.name != record["outcome"] or has_other_queries:
                    return [f"its model answers the edits of {example.place} differently"]
        return []
