"""``compare``, which the command of that name calls."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from floodingx_ext._options import Parsed, Signature, flag, options_of
from floodingx_ext._runs import RunKeywords, RunOptions, as_a_guest
from floodingx_ext.data import DataKeywords, DataSource, SplitKeywords
from floodingx_ext.finetune import (
    SHARED_SETTINGS,
    TWO_RUNS,
    MethodKeywords,
    Settings,
    StoredRun,
    flooding_remark,
)
from floodingx_ext.robustness._attacked import AttackedModel, read_model
from floodingx_ext.robustness._attacks import ATTACKS, MARGIN_TWINS, ResourcePaths
from floodingx_ext.robustness._loading import check_model_source, is_saved
from floodingx_ext.robustness._options import (
    GRID_GROUPS,
    AttackPlan,
    GridKeywords,
    LabelMap,
    TrainingPlan,
    attack_settings,
    require_textattack,
)
from floodingx_ext.robustness._table import (
    METHOD_TITLES,
    DataPlan,
    Grid,
    PlannedModel,
    claim,
    one_process,
    writing_to,
)
from floodingx_ext.robustness._targets import targets_for
from floodingx_ext.robustness._verdict.report import Verdict, give_verdict
from floodingx_ext.robustness._verdict.transfer import pooled_texts, tried_on
from floodingx_ext.robustness._victim import Victim


class CompareKeywords(GridKeywords, SplitKeywords, MethodKeywords, RunKeywords, total=False):
    label_map: LabelMap


# Every method gets the settings of plain training, so that the methods alone differ.
_DEFAULTS = {name: getattr(Settings, name) for name in SHARED_SETTINGS}
_DEFAULTS |= {"group_by_length": True, "methods": (TWO_RUNS,)}
COMPARE = Signature("compare", CompareKeywords, GRID_GROUPS, _DEFAULTS)
_FOR_TRAINING = {
    *options_of(TrainingPlan),
    *options_of(Settings),
    *SplitKeywords.__annotations__,
} - {*DataKeywords.__annotations__}

ByName = dict[
    str, list[PlannedModel]
]  # each method with a model for each seed, or each given model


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
    a DataFrame or a ``datasets.Dataset``. With two or more ``models``, it attacks them on ``data``
    and judges each against the first. A model is anything that :func:`attack` takes, or a pair of
    a model and its own tokenizer; a dictionary gives the models names. Every other flag of
    ``floodingx compare`` is a keyword of the same name::

        compare("reviews.csv", model="distilbert-base-uncased", seeds=[1, 2, 3])
        compare(frame, models={"before": old, "after": new}, tokenizer=tokenizer)
    """
    require_textattack("compare")
    parsed = COMPARE.parse(options)
    plan, run = parsed.make(AttackPlan), parsed.make(RunOptions)
    processes, source = one_process("compare", run), DataSource.of(data, validation, parsed)
    usual = [ATTACKS[name].twin_of or name for name in plan.attacks]
    twins = tuple(name for attack in usual for name in (attack, MARGIN_TWINS[attack]))
    parsed = parsed.without(["attacks"]).with_defaults({"attacks": twins})
    if models is None:
        output, by_name = _to_train(source, parsed, run.output)
    else:
        output, by_name = _to_load(models, tokenizer, source, parsed, run.output)
    planned = [each for seed in zip(*by_name.values(), strict=True) for each in seed]
    targets, attacks = planned[0].targets, planned[0].attacks
    print(targets.examples.summary(f"To attack, from {targets.examples.source}"), file=sys.stderr)
    rows = targets.order(attacks[0].seed, attacks[0].shuffle)[: plan.examples]
    with as_a_guest(processes.device):
        paths = parsed.make(ResourcePaths)
        grid = Grid(attacks, paths, processes, is_strict=True, overwrite=run.overwrite)
        claim(output)
        grid.fill(planned, len(rows))
        if grid.left_to_others:
            raise ValueError(
                f"Another process was working on {grid.left_to_others[0]}. When it has ended, the "
                "same command gives the verdict."
            )
        print("\nTrying each model on the texts found against the others.", file=sys.stderr)
        attacked = {
            name: [_read(name, each, len(rows)) for each in own] for name, own in by_name.items()
        }
        pool = pooled_texts([model for own in attacked.values() for model in own], targets, rows)
        figures: dict[str, list[dict[str, Any]]] = {name: [] for name in by_name}
        for name, own in attacked.items():
            for index, each in enumerate(by_name[name]):
                victim = Victim(each.source, processes.device, each.tokenizer)
                own[index], found = tried_on(pool, own[index], victim, targets, rows)
                figures[name].append(found)
    notes = _notes(
        attacked, models is None, len(targets.examples) - len(rows), attacks[0].query_budget
    )
    with writing_to(output):
        return give_verdict(attacked, figures, targets.examples.take(rows), notes, output)


def _read(name: str, planned: PlannedModel, count: int) -> AttackedModel:
    title = f"{name}, seed {planned.training[0].seed}" if planned.training else name
    run = StoredRun(Path(planned.source)) if is_saved(planned.source) else None
    names = [settings.attack for settings in planned.attacks]
    return read_model(title, planned.folder, run if run and run.is_run() else None, names, count)


def _to_train(source: DataSource, parsed: Parsed, output: Path | None) -> tuple[Path, ByName]:
    if "label_map" in parsed.given:
        raise ValueError("--label-map has no effect on models that compare trains itself.")
    if "level" in parsed.given:
        parsed = parsed.with_defaults({"methods": ("flooding",)})
    if set(rivals := parsed.make(TrainingPlan).methods) == {"plain"}:
        raise ValueError("--methods must name a method to compare with plain training.")
    plan = DataPlan.of(
        source, parsed.without(["methods"]).with_defaults({"methods": ("plain", *rivals)}), {}
    )
    output = output or Path("runs", f"{source.name}-compare")
    by_name: ByName = {}
    for settings, planned in zip(plan.runs, plan.models(output), strict=True):
        by_name.setdefault(_method_name(settings.method), []).append(planned)
    assert planned.training is not None
    rows = planned.training[1].train
    print(rows.summary(f"Training, from {rows.source}"), file=sys.stderr)
    return output, by_name


def _method_name(method: str) -> str:
    return {"plain": "Plain training", TWO_RUNS: "Two-run Flooding-X"}.get(
        method, METHOD_TITLES[method]
    )


def _to_load(
    models: Any, tokenizer: Any, source: DataSource, parsed: Parsed, output: Path | None
) -> tuple[Path, ByName]:
    unused = [name for name in parsed.given if name in _FOR_TRAINING]
    unused += ["validation_file"] * (source.validation_file is not None)
    if unused:
        raise ValueError(f"{flag(unused[0])} is for training, but the models are already trained.")
    if not isinstance(models, (Mapping, list, tuple)) or len(models) < 2:
        raise ValueError(
            "compare needs two or more trained models. To train from a pretrained model, name it "
            "with --model, and a data file with --file."
        )
    given = list(models.values() if isinstance(models, Mapping) else models)
    pairs = [each if isinstance(each, tuple) else (each, tokenizer) for each in given]
    for pair in pairs:
        check_model_source(*pair)
    names = [os.fspath(m) if is_saved(m) else f"Model {n}" for n, (m, _) in enumerate(pairs, 1)]
    names = list(map(str, models)) if isinstance(models, Mapping) else names
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    stems = [re.sub(r"[^\w.-]+", "-", Path(name).name)[:40] for name in names]
    output, plan = output or Path("runs", "-vs-".join(stems[:2])), parsed.make(AttackPlan)
    targets, attacks = targets_for(pairs[0][0], source, plan), attack_settings(plan.attacks, parsed)
    return output, {
        name: [PlannedModel(output / "given" / f"{number}-{stem}", targets, attacks, None, *pair)]
        for number, (name, stem, pair) in enumerate(zip(names, stems, pairs, strict=True), 1)
    }


def _notes(
    models: Mapping[str, Sequence[AttackedModel]],
    are_ours: bool,
    spare_rows: int,
    query_budget: int | None,
) -> list[str]:
    notes = [
        f"The data holds {spare_rows:,} more examples, and a larger --examples adds them."
        if spare_rows
        else "Every row that was kept from training has been attacked."
        if are_ours
        else "Every row of the data has been attacked."
    ]
    for name, seeds in models.items():
        if fewest := min(model.reversed_steps for model in seeds):
            notes.append(f"{name}: {flooding_remark(fewest)}")
    if are_ours and len(seeds) == 1:
        notes.append(
            "With one seed, the verdict is on these models. To judge the method, add seeds with "
            "--seeds."
        )
    if len(models) > 2:
        notes.append("The intervals are not widened for the number of comparisons.")
    if query_budget:
        notes.append("An example on which an attack ran out of queries counts as surviving it.")
    return notes
