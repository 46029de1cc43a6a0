"""From the attacked models of a comparison to its verdict."""

import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from floodingx_ext.robustness._attacks.folder import PAGE as ATTACK_PAGE
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT
from floodingx_ext.robustness._attacks.targets import Sample
from floodingx_ext.robustness._grid import PlannedModel
from floodingx_ext.robustness._judging.attacked import (
    NOT_FLOODED,
    TRAINED_ON_ITS_EDITS,
    AttackedModel,
)
from floodingx_ext.robustness._judging.classes import class_figures, extra_rows_note
from floodingx_ext.robustness._judging.gates import Gates
from floodingx_ext.robustness._judging.judge import Pair, judge, unequal_settings
from floodingx_ext.robustness._verdict.advice import Advisor
from floodingx_ext.robustness._verdict.report import (
    PAGE,
    Verdict,
    disagreements_of,
    portrait,
)
from floodingx_ext.robustness._verdict.sweep import Sweep
from floodingx_ext.robustness._verdict.transfer import pooled_texts, tried_on
from floodingx_ext.robustness._victims.victim import is_saved

ByName = dict[str, list[PlannedModel]]  # a model for each seed, or one given model


def read_and_cross(
    by_name: ByName, rows: Sequence[int], device: torch.device
) -> tuple[dict[str, list[AttackedModel]], dict[str, list[dict[str, Any]]]]:
    """Return each model once it has met the others' texts, and its figures."""
    print("\nTrying each model on the texts found against the others.", file=sys.stderr)
    attacked = {name: [each.read() for each in own] for name, own in by_name.items()}
    targets = next(iter(by_name.values()))[0].targets
    pool = pooled_texts([model for own in attacked.values() for model in own], targets, rows)
    figures: dict[str, list[dict[str, Any]]] = {name: [] for name in by_name}
    for name, own in attacked.items():
        for index, planned in enumerate(by_name[name]):
            own[index], found = tried_on(pool, own[index], planned.victim(device), targets, rows)
            figures[name].append(found)
    return attacked, figures


def verdict_on(
    by_name: ByName,
    attacked: Mapping[str, Sequence[AttackedModel]],
    figures: dict[str, list[dict[str, Any]]],
    sample: Sample,
    notes: list[str],
    advisor: Advisor,
    sweep: Sweep | None,
) -> Verdict:
    baseline, *others = by_name
    targets = by_name[baseline][0].targets
    labels, size = targets.labels_of(sample), len(sample.rows)
    by_seed = dict(zip((each.seed for each in by_name[baseline]), attacked[baseline], strict=True))
    pairs = {
        name: [
            (model, by_seed[m.seed]) for model, m in zip(attacked[name], by_name[name], strict=True)
        ]
        for name in others
    }
    comparisons = [judge(name, baseline, own, labels, sample.spare) for name, own in pairs.items()]
    stage, every_pair = comparisons[0].rests_on, [pair for own in pairs.values() for pair in own]
    examples = targets.examples.take(sample.rows + sample.extra)
    differing = [d for pair in every_pair for d in disagreements_of(pair, stage, examples)]
    classes = {name: class_figures(seeds, stage, labels) for name, seeds in attacked.items()}
    gates, failures = advisor.parsed.make(Gates), []
    for found in comparisons:
        accuracy = statistics.fmean(seed["accuracy"][stage] for seed in figures[found.name])
        failures += gates.failures_of_comparison(found, accuracy)
    exact = [attack for name, attack in attacked[baseline][0].attacks.items() if name in EXACT]
    notes = extra_rows_note(classes[baseline], size) + sample.notes + notes
    harder = [found for found in comparisons if found.outcome == "harder"]
    best = max(harder, key=lambda found: found.gains[stage]["value"], default=None)
    chosen = by_name[best.name if best else baseline][0]
    to_use = os.fspath(chosen.source) if is_saved(chosen.source) else chosen.name
    next_step, next_command = advisor.next_step(comparisons, attacked, size)
    return Verdict(
        comparisons=comparisons,
        model_to_use=None if attacked[chosen.name][0].flaws else to_use,
        figures=figures,
        examples=size,
        notes=notes + _notes(attacked, every_pair, sample.spare - len(sample.extra)),
        disagreements=sorted(differing, key=lambda found: found.edited is None),
        page=advisor.output / PAGE,
        next_step=next_step,
        next_command=next_command,
        edit_set=exact[0].description["settings"]["edit_set"] if exact else None,
        portraits=[portrait(name, seeds, stage) for name, seeds in attacked.items()],
        classes=classes,
        failures=failures,
        sweep=sweep,
        reports={
            model.title: {
                ATTACKS[attack].title: (planned.folder / attack / ATTACK_PAGE)
                .relative_to(advisor.output)
                .as_posix()
                for attack in model.attacks
            }
            for name in by_name
            for model, planned in zip(attacked[name], by_name[name], strict=True)
        },
    )


def _notes(
    models: Mapping[str, Sequence[AttackedModel]], pairs: Sequence[Pair], spare_rows: int
) -> list[str]:
    notes = [f"The data holds {spare_rows:,} more examples."] if spare_rows else []
    notes += [text for pair in pairs for text in unequal_settings(*pair)]
    for name, seeds in models.items():
        if fewest := min(model.reversed_steps for model in seeds):
            bound = "at least " if len(seeds) > 1 else ""
            notes.append(f"{name}: Flooding reversed {bound}{fewest:,} steps.")
        elif seeds[0].was_not_flooded and not seeds[0].stands_for_its_method:
            notes.append(f"{name}: {NOT_FLOODED}")
        attacks = seeds[0].attacks.values()
        own = [note for attack in attacks for note in attack.notes if note != TRAINED_ON_ITS_EDITS]
        notes += [f"{name}: {note}" for note in own if not note.startswith("Warning")]
        if any(record["outcome"] == "exhausted" for a in attacks for record in a.records):
            notes.append("An example on which a search ran out of queries counts as surviving it.")
    if len(models) > 2:
        notes.append("The intervals are not widened for the number of comparisons.")
    return list(dict.fromkeys(notes))
