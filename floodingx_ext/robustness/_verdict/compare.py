"""``compare``, which the command of that name calls."""

import dataclasses
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext._runs import cpu_as_default_device, flag
from floodingx_ext.finetune import (
    METHOD_DEFAULTS,
    SAMPLING,
    TWO_RUNS,
    Settings,
    checked,
    fields_in,
    flooding_remark,
)
from floodingx_ext.robustness._attacks import ATTACKS, MARGIN_TWINS, ResourcePaths
from floodingx_ext.robustness._loading import check_model_source, is_saved
from floodingx_ext.robustness._options import (
    ATTACK_CHOICES,
    ATTACK_OPTIONS,
    DEFAULT_ATTACKS,
    DEFAULT_EXAMPLES,
    attack_settings,
    require_textattack,
)
from floodingx_ext.robustness._table import (
    METHOD_TITLES,
    DataPlan,
    Entry,
    Grid,
    Preset,
    claim,
    one_process,
    writing_to,
)
from floodingx_ext.robustness._targets import targets_for
from floodingx_ext.robustness._verdict.judge import Contender
from floodingx_ext.robustness._verdict.report import Verdict, give_verdict
from floodingx_ext.robustness._verdict.trials import hold_trials

_FOR_TRAINING = (
    *("methods", "seeds", *SAMPLING),
    *(field.name for field in dataclasses.fields(Settings) if field.name not in ("method", "seed")),
)
_OPTIONS = ("attacks", *ATTACK_OPTIONS, *_FOR_TRAINING)
# Every method gets the settings of plain training, so that the methods alone differ.
_EQUAL_SETTINGS = Preset(
    {name: value for name, value in METHOD_DEFAULTS["plain"].items() if name != "clip"}
    | {"group_by_length": True}
)

Lineup = dict[str, list[Entry]]  # by the name of a model or method, with an entry for each seed


@cpu_as_default_device()
def compare(
    data: Any = None,
    *,
    models: Sequence[Any] | Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    validation: Any = None,
    **options: Any,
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
    given = checked("compare", options, _OPTIONS, ATTACK_CHOICES)
    team = one_process("compare", given)
    usual = [ATTACKS[name].twin_of or name for name in given.get("attacks") or DEFAULT_ATTACKS]
    given["attacks"] = [name for attack in usual for name in (attack, MARGIN_TWINS[attack])]
    if models is None:
        output, lineup = _to_train(data, validation, given)
    else:
        output, lineup = _to_load(models, tokenizer, data, validation, given)
    entries = [entry for seed in zip(*lineup.values(), strict=True) for entry in seed]
    targets, attacks = entries[0].targets, entries[0].attacks
    print(targets.examples.summary(f"To attack, from {targets.examples.source}"), file=sys.stderr)

    paths = ResourcePaths(**fields_in(given, ResourcePaths))
    grid = Grid(attacks, paths, team, is_strict=True, overwrite=given.get("overwrite", False))
    claim(output)
    rows = targets.order(attacks[0].seed, attacks[0].shuffle)
    rows = rows[: given.get("examples", DEFAULT_EXAMPLES)]
    grid.fill(entries, len(rows))
    if grid.left_to_others:
        raise ValueError(
            f"Another process was working on {grid.left_to_others[0]}. When it has ended, the "
            "same command gives the verdict."
        )
    print("\nTrying each model on the texts found against the others.", file=sys.stderr)
    trials = hold_trials(entries, rows, team.device)
    seeds = [entry.training[0].seed for entry in entries[:: len(lineup)] if entry.training]
    contenders = [Contender(n, trials[i :: len(lineup)], seeds) for i, n in enumerate(lineup)]
    notes = _notes(contenders, len(targets.examples) - len(rows), given)
    with writing_to(output):
        return give_verdict(contenders, targets.examples.take(rows), notes, output)


def _to_train(data: Any, validation: Any, given: dict[str, Any]) -> tuple[Path, Lineup]:
    if "label_map" in given:
        raise ValueError("--label-map has no effect on models that compare trains itself.")
    rivals = given.get("methods") or ["flooding" if "level" in given else TWO_RUNS]
    if set(rivals) == {"plain"}:
        raise ValueError("--methods must name a method to compare with plain training.")
    plan = DataPlan.of(data, validation, given | {"methods": ["plain", *rivals]}, _EQUAL_SETTINGS)
    output = given.get("output") or Path("runs", f"{plan.source.name}-compare")
    lineup: Lineup = {}
    entries = plan.entries(output)
    for run, entry in zip(plan.runs, entries, strict=True):
        lineup.setdefault(_method_name(run.method), []).append(entry)
    assert entries[0].training is not None
    rows = entries[0].training[1].train
    print(rows.summary(f"Training, from {rows.source}"), file=sys.stderr)
    return output, lineup


def _method_name(method: str) -> str:
    return {"plain": "Plain training", TWO_RUNS: "Two-run Flooding-X"}.get(
        method, METHOD_TITLES[method]
    )


def _to_load(
    models: Any, tokenizer: Any, data: Any, validation: Any, given: dict[str, Any]
) -> tuple[Path, Lineup]:
    unused = [n for n in _FOR_TRAINING if n in given] + ["validation_file"] * (
        validation is not None
    )
    if unused:
        raise ValueError(f"{flag(unused[0])} is for training, but the models are already trained.")
    if not isinstance(models, (Mapping, list, tuple)) or len(models) < 2:
        raise ValueError(
            "compare needs two or more trained models. To train from a pretrained model, name it "
            "with --model, and a data file with --file."
        )
    sources = list(models.values() if isinstance(models, Mapping) else models)
    pairs = [source if isinstance(source, tuple) else (source, tokenizer) for source in sources]
    for pair in pairs:
        check_model_source(*pair)
    names = [os.fspath(m) if is_saved(m) else f"Model {n}" for n, (m, _) in enumerate(pairs, 1)]
    names = list(map(str, models)) if isinstance(models, Mapping) else names
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    stems = [re.sub(r"[^\w.-]+", "-", Path(name).name)[:40] for name in names]
    output = given.get("output") or Path("runs", "-vs-".join(stems[:2]))
    targets, attacks = (
        targets_for(pairs[0][0], data, given),
        attack_settings(given["attacks"], given),
    )
    return output, {
        name: [Entry(output / "given" / f"{number}-{stem}", targets, attacks, None, *pair)]
        for number, (name, stem, pair) in enumerate(zip(names, stems, pairs, strict=True), 1)
    }


def _notes(contenders: Sequence[Contender], spare_rows: int, given: Mapping[str, Any]) -> list[str]:
    notes = [
        f"The data holds {spare_rows:,} more examples, and a larger --examples adds them."
        if spare_rows
        else "Every row that was kept from training has been attacked."
        if contenders[0].seeds
        else "Every row of the data has been attacked."
    ]
    for contender in contenders:
        if fewest := min(trial.reversed_steps for trial in contender.trials):
            notes.append(f"{contender.name}: {flooding_remark(fewest)}")
    if len(contenders[0].seeds) == 1:
        notes.append(
            "With one seed, the verdict is on these models. To judge the method, add seeds with "
            "--seeds."
        )
    if len(contenders) > 2:
        notes.append("The intervals are not widened for the number of comparisons.")
    if "query_budget" in given:
        notes.append("An example on which an attack ran out of queries counts as surviving it.")
    return notes
