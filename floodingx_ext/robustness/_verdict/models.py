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
from floodingx_ext.finetune._train import (
    READING_SETTINGS,
    SEARCH,
    SHARED_SETTINGS,
    TWO_RUNS,
    Settings,
    has_base_model,
    takes_readings,
)
from floodingx_ext.robustness._attacks.kinds import EXACT
from floodingx_ext.robustness._attacks.targets import targets_for
from floodingx_ext.robustness._grid import (
    PLAIN,
    DataPlan,
    PlannedModel,
    Recipe,
    Run,
    read_runs,
)
from floodingx_ext.robustness._options import AttackPlan, TrainingPlan, attack_settings
from floodingx_ext.robustness._victims.victim import check_model_source, is_saved

_FOR_TRAINING = {*options_of(TrainingPlan), *options_of(Settings), *SplitKeywords.__annotations__}
_FOR_TRAINING -= {*DataKeywords.__annotations__}


def training_plan(source: DataSource, parsed: Parsed, output: Path, overwrite: bool) -> DataPlan:
    """Plain training comes first, as the baseline."""
    if "label_map" in parsed.given:
        raise ValueError("--label-map has no effect on models that compare trains itself.")
    training = parsed.make(TrainingPlan)
    if set(training.methods) == {"plain"} and not (training.levels or parsed.make(Settings).edits):
        raise ValueError("--methods must name a method to compare with plain training.")
    methods = tuple(dict.fromkeys(["plain", *training.methods]))
    parsed = parsed.without(["methods"]).with_defaults({"methods": methods})
    return DataPlan(source, parsed, output, overwrite)


def to_train(plan: DataPlan) -> list[PlannedModel]:
    """Return the planned models, and those that earlier commands finished beside them."""
    planned = {(each.trained.recipe, each.seed): each for each in plan.models()}
    for (recipe, seed), each in list(planned.items()):
        if recipe.method == TWO_RUNS:
            unflooded = planned[key := (Recipe("plain", recipe.adds_edits), seed)]
            planned[key] = _with_readings(unflooded, each.trained.settings)
            planned[recipe, seed] = dataclasses.replace(each, plain=unflooded.source)
        elif recipe == PLAIN and plan.parsed.make(TrainingPlan).levels:
            planned[recipe, seed] = _with_readings(each, plan.settings(SEARCH))
    plain = {seed: each for (recipe, seed), each in planned.items() if recipe == PLAIN}
    for each in _finished_earlier(plan, plain):
        planned.setdefault((each.trained.recipe, each.seed), each)
    rows = next(iter(plain.values())).trained.splits.train
    print(rows.summary(f"Training, from {rows.source}"), file=sys.stderr)
    return list(planned.values())


def _with_readings(plain: PlannedModel, probing: Settings) -> PlannedModel:
    """A run that was begun without readings goes on without."""
    if takes_readings(plain.source) is False:
        return plain
    own = {name: getattr(probing, name) for name in READING_SETTINGS}
    settings = dataclasses.replace(plain.trained.settings, takes_readings=True, **own)
    return plain.retrained(plain.folder, plain.trained.recipe, settings)


def _finished_earlier(plan: DataPlan, plain: Mapping[int, PlannedModel]) -> list[PlannedModel]:
    """A level stays only with all seeds and an exact attack, or the best could not be picked.

    A method that was never flooded does not stay, since it would void every later verdict.
    """
    runs = [run for run in read_runs([plan.data_folder]) if _fits(run, plain.get(run.seed))]
    can_sweep = any(settings.attack in EXACT for settings in plan.attacks)
    models = []
    for run in runs:
        seeds = sum(other.recipe == run.recipe for other in runs)
        is_pickable = can_sweep and seeds == len(plain)
        if is_pickable if run.recipe.swept_level else not run.model.was_not_flooded:
            assert run.model.description is not None
            model = plain[run.seed].trained.settings.model
            settings = Settings(**run.model.description["settings"] | {"model": model})
            folder = plan.folder(run.recipe, run.seed)
            models.append(plain[run.seed].retrained(folder, run.recipe, settings))
    return models


def _fits(run: Run, plain: PlannedModel | None) -> bool:
    """Whether it has finished, on the rows and with the settings of this plain model."""
    if plain is None or (stored := run.model.description) is None:
        return False
    _, ours, splits = plain.trained
    names = [name for name in SHARED_SETTINGS if name != "model"]
    return (
        has_base_model(stored, ours.model)
        and all(stored["settings"][name] == getattr(ours, name) for name in names)
        and all(
            own["sha256"] == stored["data"][n]["sha256"] for n, own in splits.describe().items()
        )
    )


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
) -> list[PlannedModel]:
    unused = [name for name in parsed.given if name in _FOR_TRAINING]
    if source.validation_file is not None:
        unused.append("validation_file")
    if unused:
        raise ValueError(f"{flag(unused[0])} is for training, but the models are already trained.")
    for pair in models.values():
        check_model_source(*pair)
    plan = parsed.make(AttackPlan)
    targets = targets_for([model for model, _ in models.values()], source, plan)
    attacks = attack_settings(plan.attacks, parsed)
    return [
        PlannedModel(
            folder=output / "given" / f"{number}-{stem(name)}",
            targets=targets,
            attacks=attacks,
            model=model,
            tokenizer=tokenizer,
            given_name=name,
        )
        for number, (name, (model, tokenizer)) in enumerate(models.items(), 1)
    ]
