"""``compare``, which the command of that name calls."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from floodingx_ext._options import Signature
from floodingx_ext._runs import RunKeywords, RunOptions, as_a_guest
from floodingx_ext.data import DataSource, SplitKeywords
from floodingx_ext.finetune._train import SHARED_SETTINGS, TWO_RUNS, Settings
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT, MARGIN_TWINS, ResourcePaths
from floodingx_ext.robustness._attacks.run import attacks_for, with_figures
from floodingx_ext.robustness._attacks.targets import Sample
from floodingx_ext.robustness._grid import Grid, PlannedModel, claim, one_process, writing_to
from floodingx_ext.robustness._judging.gates import GATE_SECTIONS
from floodingx_ext.robustness._options import (
    AUTO,
    GRID_SECTIONS,
    AttackPlan,
    GridKeywords,
    LabelMap,
    TrainingPlan,
    usable_attacks,
)
from floodingx_ext.robustness._verdict.advice import Advisor
from floodingx_ext.robustness._verdict.conclusion import ByName, read_and_cross, verdict_on
from floodingx_ext.robustness._verdict.models import named, stem, to_load, to_train, training_plan
from floodingx_ext.robustness._verdict.report import (
    FIGURES,
    PAGE,
    PLOT,
    Verdict,
    write_verdict,
)
from floodingx_ext.robustness._verdict.sweep import is_swept, run_sweep
from floodingx_ext.robustness._victims.victim import output_indices


class CompareKeywords(GridKeywords, SplitKeywords, RunKeywords, total=False):
    label_map: LabelMap
    min_accuracy: float | None
    fail_if_easier: bool | None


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
        targets, choosing = targets.for_attacks(attacks), choosing and choosing.for_attacks(attacks)
        every = [dataclasses.replace(each, targets=targets, attacks=attacks) for each in every]
        sample, sweep = targets.sample(attacks, plan.examples), None
        claim(output)
        print(_plan_text(every, parsed.make(TrainingPlan), sample, output), file=sys.stderr)
        if training and choosing:
            sweep, every = run_sweep(training, every, choosing, grid, plan.examples)
        grid.fill(every, plan.examples)
        grid.check_nothing_is_left()
        by_name = _by_name(every)
        attacked, figures = read_and_cross(by_name, sample.rows, processes.device)
    advisor = Advisor(
        parsed, source, output, [model for model, _ in given.values()], tokenizer, bool(sweep)
    )
    verdict = verdict_on(by_name, attacked, figures, sample, notes + on_texts, advisor, sweep)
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
