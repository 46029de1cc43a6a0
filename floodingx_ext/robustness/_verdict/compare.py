"""``compare``, which the command of that name calls."""

import dataclasses
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Unpack

from floodingx_ext._options import Signature
from floodingx_ext._runs import RunKeywords, RunOptions, as_a_guest
from floodingx_ext.data import DataSource, SplitKeywords
from floodingx_ext.finetune._train import SHARED_SETTINGS, TWO_RUNS, Settings
from floodingx_ext.robustness._attack_folder import PAGE as ATTACK_PAGE
from floodingx_ext.robustness._attack_run import attacks_for, with_figures
from floodingx_ext.robustness._attacked import (
    NOT_FLOODED,
    TRAINED_ON_ITS_EDITS,
    AttackedModel,
)
from floodingx_ext.robustness._attacks import ATTACKS, EXACT, MARGIN_TWINS, ResourcePaths
from floodingx_ext.robustness._classes import class_figures, extra_rows_note
from floodingx_ext.robustness._gates import GATE_SECTIONS, Gates
from floodingx_ext.robustness._grid import Grid, PlannedModel, claim, one_process, writing_to
from floodingx_ext.robustness._judge import Pair, judge, unequal_settings
from floodingx_ext.robustness._options import (
    AUTO,
    GRID_SECTIONS,
    AttackPlan,
    GridKeywords,
    LabelMap,
    TrainingPlan,
    usable_attacks,
)
from floodingx_ext.robustness._targets import Sample
from floodingx_ext.robustness._verdict.advice import Advisor
from floodingx_ext.robustness._verdict.models import named, stem, to_load, to_train, training_plan
from floodingx_ext.robustness._verdict.report import (
    FIGURES,
    PAGE,
    PLOT,
    Verdict,
    disagreements_of,
    portrait,
    write_verdict,
)
from floodingx_ext.robustness._verdict.sweep import Sweep, is_swept, run_sweep
from floodingx_ext.robustness._verdict.transfer import pooled_texts, tried_on
from floodingx_ext.robustness._victim import output_indices


class CompareKeywords(GridKeywords, SplitKeywords, RunKeywords, total=False):
    label_map: LabelMap
    min_accuracy: float | None
    fail_if_easier: bool | None


ByName = dict[str, list[PlannedModel]]  # a model for each seed, or one given model

# Every method gets the settings of plain training, so that the methods alone differ.
_DEFAULTS = {name: getattr(Settings, name) for name in SHARED_SETTINGS}
_DEFAULTS |= {"group_by_length": True, "methods": (TWO_RUNS,)}
COMPARE = Signature("compare", CompareKeywords, GRID_SECTIONS | GATE_SECTIONS, _DEFAULTS)


def compare(
    data: Any = None,
    *,
    models: Sequence[Any] | Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    validation: Any = None,
    **options: Unpack[CompareKeywords],
) -> Verdict:
    """Find out whether one model is harder to attack than another, or resume that work.

    Without ``models``, it trains plainly and with two-run Flooding-X on ``data``, which is a path,
    a DataFrame or a ``datasets.Dataset``. With ``edits``, the second model trains on edits instead,
    and so does each of the ``methods``. With ``levels``, it floods at each of them, picks the best
    on some rows and judges it on the others. With two or more ``models``, it attacks them on
    ``data`` and judges each against the first. A model is anything that :func:`attack` takes, or a
    pair of a model and its own tokenizer; a dictionary gives the models names. Every other flag of
    ``floodingx compare`` is a keyword of the same name::

        compare("reviews.csv", model="distilbert-base-uncased", edits=0.25, seeds=[1, 2, 3])
        compare(frame, models={"before": old, "after": new}, tokenizer=tokenizer)
        assert compare(frame, models=[old, new], fail_if_easier=True).passed
    """
    parsed = COMPARE.parse(options)
    if "level" in parsed.given:
        parsed = parsed.with_defaults({"methods": ("flooding",)})
    elif parsed.given.keys() & {"edits", "levels"}:
        parsed = parsed.with_defaults({"methods": ("plain",)})
    plan, run = parsed.make(AttackPlan), parsed.make(RunOptions)
    given = {} if models is None else named(models, tokenizer)
    processes, source = one_process("compare", run), DataSource.of(data, validation, parsed)
    name = "-vs-".join(map(stem, list(given)[:2])) or f"{source.name}-compare"
    output, are_given = run.output or Path("runs", name), "attacks" in parsed.given
    usual = [ATTACKS[name].twin_of or name for name in plan.attacks]
    usual, notes = usable_attacks("compare", usual, are_given)
    twins = tuple(name for attack in usual for name in (attack, MARGIN_TWINS.get(attack, attack)))
    with_twins = parsed.without(["attacks"]).with_defaults({"attacks": twins})
    training = None if given else training_plan(source, with_twins, output, run.overwrite)
    every = to_train(training) if training else to_load(given, source, with_twins, output)
    targets = dataclasses.replace(every[0].targets, judges_classes=True)
    attacks, choosing = list(every[0].attacks), None
    if "levels" in parsed.given or any(map(is_swept, every)):
        choosing, targets = targets.split_for_choice()
    print(targets.examples.summary(f"To attack, from {targets.examples.source}"), file=sys.stderr)
    notes = targets.notes + notes
    with as_a_guest(processes.device):
        for planned in every if given else ():  # each must load before anything is replaced
            victim = planned.victim(processes.device)
            output_indices(targets.examples, victim, targets.label_map, targets.usual_order)
            attacks, on_scores = attacks_for(victim, attacks, are_given)
            notes += on_scores
            del victim
        grid = Grid(
            attacks,
            parsed.make(ResourcePaths),
            processes,
            is_strict=True,
            overwrite=run.overwrite,
            after_each_task=lambda: _remove_verdict(output) if run.overwrite else None,
        )
        attacks, on_texts = with_figures(attacks, grid.resources, targets)
        if choosing and not any(settings.attack in EXACT for settings in attacks):
            raise ValueError("--levels picks by exact accuracy, so add one-typo to --attacks.")
        every = [dataclasses.replace(each, targets=targets, attacks=attacks) for each in every]
        sample, sweep = targets.sample(attacks, plan.examples), None
        claim(output)
        print(_plan_text(every, parsed.make(TrainingPlan), sample, output), file=sys.stderr)
        if training and choosing:
            sweep, every = run_sweep(training, every, choosing, grid, plan.examples)
        grid.fill(every, plan.examples)
        grid.check_nothing_is_left()
        by_name = _by_name(every)
        attacked, figures = _read_and_cross(by_name, sample.rows, processes.device)
    advisor = Advisor(parsed, source, output, [model for model, _ in given.values()], bool(sweep))
    verdict = _verdict(by_name, attacked, figures, sample, notes + on_texts, advisor, sweep)
    with writing_to(output):
        write_verdict(verdict)
    return verdict


def _by_name(models: Sequence[PlannedModel]) -> ByName:
    by_name: ByName = {}
    for each in models:
        by_name.setdefault(each.name, []).append(each)
    return by_name


def _remove_verdict(output: Path) -> None:
    """It rested on what has just been replaced."""
    for name in (PAGE, FIGURES, PLOT):
        (output / name).unlink(missing_ok=True)


def _plan_text(
    models: Sequence[PlannedModel], training: TrainingPlan, sample: Sample, output: Path
) -> str:
    lines = [f"The plan, in {output}:"]
    for name, own in _by_name(models).items():
        if own[0].training:
            _, settings, splits = own[0].training
            seeds = ", ".join(str(each.seed) for each in own)
            steps = settings.epochs * -(-len(splits.train) // settings.batch_size)
            lines.append(f"  Train {name} for {steps:,} steps, with seed(s) {seeds}.")
    if AUTO in training.levels:
        lines.append("  Train as long at four levels from the range that the plain run finds.")
    attacks = ", ".join(settings.attack for settings in models[0].attacks)
    lines.append(f"  Attack each model on {len(sample.rows):,} examples with {attacks}.")
    if sample.extra:
        lines.append(f"  The exact attacks take {len(sample.extra):,} more, of classes with few.")
    return "\n".join(lines)


def _read_and_cross(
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


def _verdict(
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
    spare_rows = len(targets.usable_rows) - size
    comparisons = [judge(name, baseline, own, labels, spare_rows) for name, own in pairs.items()]
    stage, every_pair = comparisons[0].rests_on, [pair for own in pairs.values() for pair in own]
    examples = targets.examples.take(sample.rows + sample.extra)
    differing = [d for pair in every_pair for d in disagreements_of(pair, stage, examples)]
    classes = {name: class_figures(seeds, stage, labels) for name, seeds in attacked.items()}
    gates, failures = advisor.parsed.make(Gates), []
    for found in comparisons:
        accuracy = statistics.fmean(seed["accuracy"][stage] for seed in figures[found.name])
        failures += gates.failures_of_comparison(found, accuracy)
    exact = [attack for name, attack in attacked[baseline][0].attacks.items() if name in EXACT]
    saved = [
        f"{model.title}: The model is in {planned.source}."
        for found in comparisons
        for model, planned in zip(attacked[found.name], by_name[found.name], strict=True)
        if found.outcome == "harder" and planned.training
    ]
    notes = extra_rows_note(classes[baseline], size) + notes
    next_step, next_command = advisor.next_step(comparisons, attacked, size)
    return Verdict(
        comparisons=comparisons,
        figures=figures,
        examples=size,
        notes=notes + _notes(attacked, every_pair, spare_rows - len(sample.extra)) + saved,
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
