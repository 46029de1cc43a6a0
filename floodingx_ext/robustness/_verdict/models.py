"""The models of a comparison: those that it trains, or those that it is given."""

import dataclasses
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from floodingx_ext._options import Parsed, flag, options_of
from floodingx_ext.data import DataKeywords, DataSource, SplitKeywords
from floodingx_ext.finetune import (
    SHARED_SETTINGS,
    TRAINING_METHODS,
    TWO_RUNS,
    Settings,
    SharedSearch,
    StoredRun,
)
from floodingx_ext.robustness._options import AttackPlan, TrainingPlan, attack_settings
from floodingx_ext.robustness._table import METHOD_TITLES, MODEL, DataPlan, PlannedModel
from floodingx_ext.robustness._targets import targets_for
from floodingx_ext.robustness._victim import check_model_source, is_saved

ByName = dict[
    str, list[PlannedModel]
]  # each method with a model for each seed, or each given model

_FOR_TRAINING = {*options_of(TrainingPlan), *options_of(Settings), *SplitKeywords.__annotations__}
_FOR_TRAINING -= {*DataKeywords.__annotations__}
_NAMES = METHOD_TITLES | {"plain": "Plain training", TWO_RUNS: "Two-run Flooding-X"}


def to_train(source: DataSource, parsed: Parsed, output: Path, overwrite: bool) -> ByName:
    if "label_map" in parsed.given:
        raise ValueError("--label-map has no effect on models that compare trains itself.")
    if set(rivals := parsed.make(TrainingPlan).methods) == {"plain"}:
        raise ValueError("--methods must name a method to compare with plain training.")
    parsed = parsed.without(["methods"]).with_defaults({"methods": ("plain", *rivals)})
    plan = DataPlan.of(source, parsed, {})
    planned = dict(zip(((r.method, r.seed) for r in plan.runs), plan.models(output), strict=True))
    for run in plan.runs:
        plain = planned["plain", run.seed]
        if run.method == TWO_RUNS:
            shared = SharedSearch(plain.folder / MODEL, run)
            for key in (("plain", run.seed), (TWO_RUNS, run.seed)):
                planned[key] = dataclasses.replace(planned[key], shared=shared)
    for run in [run for run in plan.runs if run.method == "plain" and not overwrite]:
        for method in (method for method in TRAINING_METHODS if method not in ("plain", *rivals)):
            folder = plan.folder(output, dataclasses.replace(run, method=method))
            if earlier := _finished_earlier(folder, planned["plain", run.seed]):
                planned[method, run.seed] = earlier
    by_name: ByName = {}
    for (method, _), each in planned.items():
        by_name.setdefault(_NAMES[method], []).append(each)
    assert plain.training is not None
    rows = plain.training[1].train
    print(rows.summary(f"Training, from {rows.source}"), file=sys.stderr)
    return by_name


def _finished_earlier(folder: Path, plain: PlannedModel) -> PlannedModel | None:
    """Return a method's model that an earlier command trained beside this plain one."""
    assert plain.training is not None
    if not (run := StoredRun(folder / MODEL)).is_finished():
        return None
    stored, (ours, splits) = run.description(), plain.training
    settings = Settings(**stored["settings"])
    has_our_rows = all(
        own["sha256"] == stored["data"][n]["sha256"] for n, own in splits.describe().items()
    )
    if not has_our_rows or any(getattr(settings, n) != getattr(ours, n) for n in SHARED_SETTINGS):
        return None
    return dataclasses.replace(plain, folder=folder, training=(settings, splits), shared=None)


def named(models: Any, tokenizer: Any) -> dict[str, tuple[Any, Any]]:
    """Return each given model with its tokenizer."""
    if not isinstance(models, (Mapping, list, tuple)) or len(models) < 2:
        raise ValueError(
            "compare needs two or more trained models. To train from a pretrained model, name it "
            "with --model, and a data file with --file."
        )
    given = list(models.values() if isinstance(models, Mapping) else models)
    pairs = [each if isinstance(each, tuple) else (each, tokenizer) for each in given]
    names = [os.fspath(m) if is_saved(m) else f"Model {n}" for n, (m, _) in enumerate(pairs, 1)]
    names = list(map(str, models)) if isinstance(models, Mapping) else names
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    return dict(zip(names, pairs, strict=True))


def stem(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(name).name)[:40]


def to_load(
    models: Mapping[str, tuple[Any, Any]], source: DataSource, parsed: Parsed, output: Path
) -> ByName:
    unused = [name for name in parsed.given if name in _FOR_TRAINING]
    unused += ["validation_file"] * (source.validation_file is not None)
    if unused:
        raise ValueError(f"{flag(unused[0])} is for training, but the models are already trained.")
    for pair in models.values():
        check_model_source(*pair)
    plan, (first, _) = parsed.make(AttackPlan), next(iter(models.values()))
    targets, attacks = targets_for(first, source, plan), attack_settings(plan.attacks, parsed)
    return {
        name: [
            PlannedModel(output / "given" / f"{number}-{stem(name)}", targets, attacks, None, *pair)
        ]
        for number, (name, pair) in enumerate(models.items(), 1)
    }
