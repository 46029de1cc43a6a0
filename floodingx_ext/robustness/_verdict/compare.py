"""``compare``, which the command of that name calls."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Unpack

from floodingx_ext._options import Signature
from floodingx_ext._runs import RunKeywords, RunOptions, as_a_guest
from floodingx_ext.data import DataSource, SplitKeywords
from floodingx_ext.finetune import (
    SHARED_SETTINGS,
    TWO_RUNS,
    EditKeywords,
    MethodKeywords,
    Settings,
    StoredRun,
    flooding_remark,
)
from floodingx_ext.robustness._attack_folder import PAGE as ATTACK_PAGE
from floodingx_ext.robustness._attack_run import with_figures
from floodingx_ext.robustness._attacked import TRAINED_ON_ITS_EDITS, AttackedModel, read_model
from floodingx_ext.robustness._attacks import ATTACKS, EXACT, MARGIN_TWINS, ResourcePaths
from floodingx_ext.robustness._judge import Pair, judge, unequal_settings
from floodingx_ext.robustness._options import (
    GRID_SECTIONS,
    AttackPlan,
    GridKeywords,
    LabelMap,
    usable_attacks,
)
from floodingx_ext.robustness._table import (
    Grid,
    PlannedModel,
    claim,
    is_claimed,
    one_process,
    writing_to,
)
from floodingx_ext.robustness._verdict.advice import Advisor
from floodingx_ext.robustness._verdict.models import ByName, named, stem, to_load, to_train
from floodingx_ext.robustness._verdict.report import (
    FIGURES,
    PAGE,
    Verdict,
    disagreements_of,
    portrait,
    write_verdict,
)
from floodingx_ext.robustness._verdict.transfer import pooled_texts, tried_on
from floodingx_ext.robustness._victim import is_saved


class CompareKeywords(
    GridKeywords, SplitKeywords, MethodKeywords, EditKeywords, RunKeywords, total=False
):
    label_map: LabelMap


# Every method gets the settings of plain training, so that the methods alone differ.
_DEFAULTS = {name: getattr(Settings, name) for name in SHARED_SETTINGS}
_DEFAULTS |= {"group_by_length": True, "methods": (TWO_RUNS,)}
COMPARE = Signature("compare", CompareKeywords, GRID_SECTIONS, _DEFAULTS)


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
    and so does each of the ``methods``. With two or more ``models``, it attacks them on ``data``
    and judges each against the first. A model is anything that :func:`attack` takes, or a pair of
    a model and its own tokenizer; a dictionary gives the models names. Every other flag of
    ``floodingx compare`` is a keyword of the same name::

        compare("reviews.csv", model="distilbert-base-uncased", edits=0.25, seeds=[1, 2, 3])
        compare(frame, models={"before": old, "after": new}, tokenizer=tokenizer)
    """
    parsed = COMPARE.parse(options)
    parsed = parsed.with_defaults({"methods": ("plain",)} if parsed.given.get("edits") else {})
    parsed = parsed.with_defaults({"methods": ("flooding",)} if "level" in parsed.given else {})
    plan, run = parsed.make(AttackPlan), parsed.make(RunOptions)
    _remove_verdict(run.output)
    given = {} if models is None else named(models, tokenizer)
    processes, source = one_process("compare", run), DataSource.of(data, validation, parsed)
    name = "-vs-".join(map(stem, list(given)[:2])) or f"{source.name}-compare"
    _remove_verdict(output := run.output or Path("runs", name))
    usual = [ATTACKS[name].twin_of or name for name in plan.attacks]
    usual = usable_attacks("compare", usual, "attacks" in parsed.given)
    twins = tuple(name for attack in usual for name in (attack, MARGIN_TWINS.get(attack, attack)))
    with_twins = parsed.without(["attacks"]).with_defaults({"attacks": twins})
    if given:
        by_name = to_load(given, source, with_twins, output)
    else:
        by_name = to_train(source, with_twins, output, run.overwrite)
    first = next(iter(by_name.values()))[0]
    targets, settings = first.targets, first.attacks[0]
    print(targets.examples.summary(f"To attack, from {targets.examples.source}"), file=sys.stderr)
    rows = targets.order(settings.seed, settings.shuffle)[: plan.examples]
    with as_a_guest(processes.device):
        paths = parsed.make(ResourcePaths)
        grid = Grid(first.attacks, paths, processes, is_strict=True, overwrite=run.overwrite)
        attacks, notes = with_figures(first.attacks, grid.resources, targets)
        for own in by_name.values():
            own[:] = [dataclasses.replace(each, attacks=attacks) for each in own]
        claim(output)
        print(_plan_text(by_name, len(rows), output), file=sys.stderr)
        grid.fill(sorted((m for own in by_name.values() for m in own), key=_seed), len(rows))
        if grid.left_to_others:
            raise ValueError(
                f"Another process was working on {grid.left_to_others[0]}. When it has ended, the "
                "same command gives the verdict."
            )
        attacked, figures = _read_and_cross(by_name, rows, processes.device)
    advisor = Advisor(parsed, source, output, [model for model, _ in given.values()])
    verdict = _verdict(by_name, attacked, figures, rows, notes, advisor)
    with writing_to(output):
        write_verdict(verdict)
    return verdict


def _remove_verdict(output: Path | None) -> None:
    """If this run fails, the verdict of an earlier one must not pass for its own."""
    if output and is_claimed(output):
        for name in (PAGE, FIGURES):
            (output / name).unlink(missing_ok=True)


def _seed(planned: PlannedModel) -> int:
    return planned.training[0].seed if planned.training else 0


def _plan_text(by_name: ByName, examples: int, output: Path) -> str:
    lines = [f"The plan, in {output}:"]
    for name, own in by_name.items():
        if own[0].training:
            settings, splits = own[0].training
            seeds = ", ".join(str(_seed(each)) for each in own)
            steps = settings.epochs * -(-len(splits.train) // settings.batch_size)
            lines.append(f"  Train {name} for {steps:,} steps, with seed(s) {seeds}.")
    count, attacks = sum(map(len, by_name.values())), ", ".join(a.attack for a in own[0].attacks)
    return "\n".join([*lines, f"  Attack {count} models on {examples:,} examples with {attacks}."])


def _read_and_cross(
    by_name: ByName, rows: Sequence[int], device: torch.device
) -> tuple[dict[str, list[AttackedModel]], dict[str, list[dict[str, Any]]]]:
    """Return each model once it has met the others' texts, and its figures."""
    print("\nTrying each model on the texts found against the others.", file=sys.stderr)
    attacked = {name: [_read(name, m, len(rows)) for m in own] for name, own in by_name.items()}
    targets = next(iter(by_name.values()))[0].targets
    pool = pooled_texts([model for own in attacked.values() for model in own], targets, rows)
    figures: dict[str, list[dict[str, Any]]] = {name: [] for name in by_name}
    for name, own in attacked.items():
        for index, planned in enumerate(by_name[name]):
            own[index], found = tried_on(pool, own[index], planned.victim(device), targets, rows)
            figures[name].append(found)
    return attacked, figures


def _read(name: str, planned: PlannedModel, count: int) -> AttackedModel:
    title = f"{name}, seed {_seed(planned)}" if planned.training else name
    run = StoredRun(Path(planned.source)) if is_saved(planned.source) else None
    names = [settings.attack for settings in planned.attacks]
    return read_model(title, planned.folder, run if run and run.is_run() else None, names, count)


def _verdict(
    by_name: ByName,
    attacked: Mapping[str, Sequence[AttackedModel]],
    figures: dict[str, list[dict[str, Any]]],
    rows: Sequence[int],
    notes: list[str],
    advisor: Advisor,
) -> Verdict:
    baseline, *others = by_name
    examples = by_name[baseline][0].targets.examples
    by_seed = dict(zip(map(_seed, by_name[baseline]), attacked[baseline], strict=True))
    pairs = {
        name: [
            (model, by_seed[_seed(m)])
            for model, m in zip(attacked[name], by_name[name], strict=True)
        ]
        for name in others
    }
    spare_rows = len(examples) - len(rows)
    comparisons = [judge(name, baseline, own, spare_rows) for name, own in pairs.items()]
    stage, every_pair = comparisons[0].rests_on, [pair for own in pairs.values() for pair in own]
    differing = [
        d for pair in every_pair for d in disagreements_of(pair, stage, examples.take(rows))
    ]
    exact = [attack for name, attack in attacked[baseline][0].attacks.items() if name in EXACT]
    saved = [
        f"{model.title}: The model is in {planned.source}."
        for found in comparisons
        for model, planned in zip(attacked[found.name], by_name[found.name], strict=True)
        if found.outcome == "harder" and planned.training
    ]
    return Verdict(
        comparisons,
        figures,
        len(rows),
        notes + _notes(attacked, every_pair, spare_rows) + saved,
        sorted(differing, key=lambda found: found.edited is None),
        advisor.output / PAGE,
        *advisor.next_step(comparisons, attacked, len(rows)),
        exact[0].description["settings"]["edit_set"] if exact else None,
        [portrait(name, seeds, stage) for name, seeds in attacked.items()],
        {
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
    notes = [f"The data holds {spare_rows:,} more examples."] * bool(spare_rows)
    notes += [text for pair in pairs for text in unequal_settings(*pair)]
    for name, seeds in models.items():
        if fewest := min(model.reversed_steps for model in seeds):
            notes.append(f"{name}: {flooding_remark(fewest)}")
        attacks = seeds[0].attacks.values()
        own = [note for attack in attacks for note in attack.notes if note != TRAINED_ON_ITS_EDITS]
        notes += [f"{name}: {note}" for note in own if not note.startswith("Warning")]
        if any(record["outcome"] == "exhausted" for a in attacks for record in a.records):
            notes.append("An example on which a search ran out of queries counts as surviving it.")
    if len(models) > 2:
        notes.append("The intervals are not widened for the number of comparisons.")
    return list(dict.fromkeys(notes))
