"""Tries each model on the texts that the attacks found against all of them."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from floodingx_ext.robustness._attacks.outcomes import Texts
from floodingx_ext.robustness._attacks.targets import Targets
from floodingx_ext.robustness._changes import changed_share
from floodingx_ext.robustness._judging.attacked import CLEAN, MARGIN, AttackedModel
from floodingx_ext.robustness._judging.metrics import calibration_error
from floodingx_ext.robustness._victims.victim import Victim, output_indices


def pooled_texts(
    models: Sequence[AttackedModel], targets: Targets, rows: Sequence[int]
) -> list[list[Texts]]:
    """A failed attack's best attempt obeys the same limits, and may well fool another model."""
    pool: list[dict[Texts, None]] = [{} for _ in rows]
    for attack in (attack for model in models for attack in model.searches.values()):
        for texts, row, record in zip(pool, rows, attack.records, strict=True):
            if record["adversarial"] is not None:
                texts[targets.edited_texts(row, record)] = None
    return list(map(list, pool))


def tried_on(
    pool: Sequence[Sequence[Texts]],
    model: AttackedModel,
    victim: Victim,
    targets: Targets,
    rows: Sequence[int],
) -> tuple[AttackedModel, dict[str, Any]]:
    """Return the model with the texts that fool it, the smallest edit first, and its figures."""
    examples = targets.examples.take(rows)
    indices = output_indices(targets.examples, victim, targets.label_map, targets.usual_order)
    fooling: dict[int, list[Texts]] = defaultdict(list)
    for attack in model.searches.values():
        for index, record in enumerate(attack.records):
            if record["outcome"] == "succeeded":
                fooling[index].append(targets.edited_texts(rows[index], record))
    survivors = dataclasses.replace(model, fooling={}).right.get(MARGIN, [])
    tried = [(i, texts) for i, survives in enumerate(survivors) if survives for texts in pool[i]]
    answers = victim.logits([texts for _, texts in tried]).argmax(1).tolist()
    for (index, texts), answer in zip(tried, answers, strict=True):
        label = indices[examples.labels[index]]
        if answer != label and victim.wrong_answer(texts, label) is not None:
            fooling[index].append(texts)

    def share(index: int, texts: Texts) -> float:
        columns = slice(None) if (c := targets.column) is None else slice(c, c + 1)
        seen = victim.seen_part(examples.texts[index])
        return changed_share(" ".join(seen[columns]), " ".join(texts[columns]))

    ranked = {i: sorted(found, key=lambda t, i=i: (share(i, t), t)) for i, found in fooling.items()}  # type: ignore[misc]
    model = dataclasses.replace(model, fooling=ranked)
    changed = [share(index, found[0]) for index, found in ranked.items()]
    mean_confidence = error = None
    if victim.has_scores:
        confidence = victim.logits(examples.texts).double().softmax(1).amax(1).tolist()
        mean_confidence = 100 * statistics.fmean(confidence)
        error = 100 * calibration_error(confidence, model.right[CLEAN])
    return model, {
        "accuracy": {name: 100 * statistics.fmean(right) for name, right in model.right.items()},
        "confidence": mean_confidence,
        "calibration_error": error,
        "words_changed": 100 * statistics.fmean(changed) if changed else None,
        "flood_level": model.result.get("flood_level"),
    }
