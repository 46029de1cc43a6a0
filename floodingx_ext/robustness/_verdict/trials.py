"""What each model withstood, of its own attacks and of the texts found against the others."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from floodingx_ext.finetune import StoredRun, reversed_steps
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._edits import changed_share
from floodingx_ext.robustness._loading import is_saved
from floodingx_ext.robustness._metrics import RIGHT_AFTER, RIGHT_BEFORE, calibration_error
from floodingx_ext.robustness._table import Entry, attack_warnings, never_flooded, read_attacks
from floodingx_ext.robustness._victim import Victim, output_indices

CLEAN, USUAL, MARGIN, WORST = "clean", "usual", "margin", "worst"

Texts = tuple[str, ...]
Records = Mapping[str, Sequence[Mapping[str, Any]]]  # by attack


@dataclasses.dataclass(frozen=True)
class Trial:
    """One model on the attacked examples. Every list has an item for each example."""

    right: dict[str, list[bool]]  # by the name of an attack, or of a stage such as WORST
    confidence: list[float]
    smallest_edit: list[Texts | None]  # of those that turn a right answer
    changed: list[float]  # the share of words in the smallest edits, where there is one
    run: dict[str, Any] | None  # the description of its training, if that is known
    flood_level: float | None
    flaws: list[str]
    reversed_steps: int = 0

    def figures(self) -> dict[str, Any]:
        return {
            "accuracy": {name: 100 * statistics.fmean(right) for name, right in self.right.items()},
            "confidence": 100 * statistics.fmean(self.confidence),
            "calibration_error": 100 * calibration_error(self.confidence, self.right[CLEAN]),
            "words_changed": 100 * statistics.fmean(self.changed) if self.changed else None,
            "flood_level": self.flood_level,
        }


def hold_trials(entries: Sequence[Entry], rows: Sequence[int], device: torch.device) -> list[Trial]:
    """All entries must have met the same attacks on ``rows``."""
    names = [settings.attack for settings in entries[0].attacks]
    cells = [{n: c for n, c in read_attacks(e.folder).items() if n in names} for e in entries]
    records = [{name: cell[name].records[: len(rows)] for name in names} for cell in cells]
    # A failed attack's best attempt obeys the same limits, and may well fool another model.
    pool: list[dict[Texts, None]] = [{} for _ in rows]
    for by_attack in records:
        for found in by_attack.values():
            for texts, row, record in zip(pool, rows, found, strict=True):
                if record["adversarial"] is not None:
                    texts[entries[0].targets.edited_texts(row, record)] = None
    return [
        _trial(entry, rows, own, pool, attack_warnings(cell), device)
        for entry, own, cell in zip(entries, records, cells, strict=True)
    ]


def _trial(
    entry: Entry,
    rows: Sequence[int],
    records: Records,
    pool: Sequence[Mapping[Texts, None]],
    warnings: list[str],
    device: torch.device,
) -> Trial:
    targets, victim = entry.targets, Victim(entry.source, device, entry.tokenizer)
    examples = targets.examples.take(rows)
    indices = output_indices(targets.examples, victim, targets.label_map, targets.usual_order)
    right = _survivors(records)

    fooling: dict[int, list[Texts]] = defaultdict(list)
    for found in records.values():
        for index, record in enumerate(found):
            if record["outcome"] == "succeeded":
                fooling[index].append(targets.edited_texts(rows[index], record))
    tried = [
        (i, texts) for i, survives in enumerate(right[MARGIN]) if survives for texts in pool[i]
    ]
    answers = victim.logits_of_many([texts for _, texts in tried]).argmax(1).tolist()
    for (index, texts), answer in zip(tried, answers, strict=True):
        if answer != indices[examples.labels[index]]:
            fooling[index].append(texts)
    right[WORST] = [survives and i not in fooling for i, survives in enumerate(right[MARGIN])]

    def share(index: int, texts: Texts) -> float:
        columns = slice(None) if (c := targets.column) is None else slice(c, c + 1)
        return changed_share(" ".join(examples.texts[index][columns]), " ".join(texts[columns]))

    smallest = {i: min((share(i, texts), texts) for texts in found) for i, found in fooling.items()}
    run = StoredRun(Path(entry.source)) if is_saved(entry.source) else None
    run = run if run and run.is_run() else None
    level = run.result().get("flood_level") if run else None
    return Trial(
        right,
        victim.logits_of_many(examples.texts).double().softmax(1).amax(1).tolist(),
        [smallest[index][1] if index in smallest else None for index in range(len(rows))],
        [changed for changed, _ in smallest.values()],
        run.description() if run else None,
        level,
        (never_flooded(run) if run else []) + warnings,
        reversed_steps(run.events()) if run and level else 0,
    )


def _survivors(records: Records) -> dict[str, list[bool]]:
    def by_all(names: Sequence[str], outcomes: Sequence[str]) -> list[bool]:
        by_example = zip(*(records[name] for name in names), strict=True)
        return [all(record["outcome"] in outcomes for record in found) for found in by_example]

    usual = [name for name in records if not ATTACKS[name].twin_of]
    return {
        CLEAN: by_all(list(records), RIGHT_BEFORE),
        **{name: by_all([name], RIGHT_AFTER) for name in records},
        USUAL: by_all(usual, RIGHT_AFTER),
        MARGIN: by_all(list(records), RIGHT_AFTER),
    }
