"""``train`` and ``find_level``, which the commands of those names call."""

import dataclasses
import functools
import itertools
import shlex
import sys
from pathlib import Path
from typing import Any

from floodingx_ext._runs import Team, cpu_as_default_device, join_team
from floodingx_ext._training import LevelResult, probe_accordance
from floodingx_ext.data import DataSource, Splits, load_splits
from floodingx_ext.finetune._level import choose_level, readings_in, reversed_steps
from floodingx_ext.finetune._loop import make_job, run_training
from floodingx_ext.finetune._methods.flooding import probe_loss, probe_rows
from floodingx_ext.finetune._options import READING, SAMPLING, as_flags, checked, fields_in
from floodingx_ext.finetune._result import TrainResult
from floodingx_ext.finetune._run_folder import FIRST_RUN, PLOT, PROBE_PLOT, StoredRun
from floodingx_ext.finetune._settings import (
    METHOD_DEFAULTS,
    SEARCH,
    TWO_RUNS,
    Settings,
    make_settings,
)

MOST_CLASSES_TO_PAIR = 8  # unless asked: the pairs take two gradients' memory per class
_OPTIONS = (
    *("dataset", "data_dir", *SAMPLING, *READING),
    *(field.name for field in dataclasses.fields(Settings)),
    *("output", "overwrite", "device", "checkpoint_every"),
)


def train(data: Any = None, *, validation: Any = None, **options: Any) -> TrainResult:
    """Fine-tune a text classifier, or resume the run that is in ``output``.

    ``data`` and ``validation`` are each a path, a DataFrame or a ``datasets.Dataset``. Every other
    flag of ``floodingx train`` is a keyword of the same name, with the same default::

        train(frame, method="flooding-x-two-runs", model="distilbert-base-uncased", epochs=5)
    """
    given = checked("train", options, _OPTIONS)
    given.setdefault("method", "flooding" if "level" in given else "flooding-x")
    return _carry_out(data, validation, given)


def find_level(data: Any = None, *, validation: Any = None, **options: Any) -> TrainResult:
    """Train once without flooding, and return the flood level as ``result.search.level``.

    It takes the arguments of :func:`train`, but for ``method``, and also ``class_pairs``.
    """
    given = checked("find_level", options, {*_OPTIONS, "class_pairs"} - {"method"})
    return _carry_out(data, validation, given | {"method": SEARCH})


@cpu_as_default_device()
def _carry_out(data: Any, validation: Any, given: dict[str, Any]) -> TrainResult:
    settings = make_settings(**fields_in(given, Settings))
    splits = load_splits(DataSource.of(data, validation, given))
    output = given.get("output") or Path("runs", f"{splits.source.name}-{settings.method}")
    with join_team(given.get("device")) as team:
        if team.is_rank_zero:
            for role, examples in (("Training", splits.train), ("Validation", splits.validation)):
                print(examples.summary(f"{role}, from {examples.source}"), file=sys.stderr)
        overwrite, every = given.get("overwrite", False), given.get("checkpoint_every")
        stored = run_training(
            settings, splits, output, team, overwrite=overwrite, checkpoint_every=every
        )
        if team.is_rank_zero and stored.get("was_finished"):
            print(f"{output} already holds this run, finished.", file=sys.stderr)
        result = team.from_rank_zero(lambda: _result(stored, settings, splits, output, given))
        if settings.method == SEARCH and result.search and team.is_rank_zero:
            result.search.plot(output / PLOT)
            _draw_last_probe(settings, splits, output, team, given.get("class_pairs"))
        return result


def _draw_last_probe(
    settings: Settings, splits: Splits, output: Path, team: Team, class_pairs: bool | None
) -> None:
    job = make_job(dataclasses.replace(settings, model=str(output)), splits, team)
    model, batches = job.classifier.model, itertools.islice(probe_rows(job), settings.probe_batches)
    if class_pairs is None:
        class_pairs = len(splits.classes) <= MOST_CLASSES_TO_PAIR
    try:
        loss_fn = functools.partial(probe_loss, job)
        probe = probe_accordance(model, loss_fn, batches, class_pairs=class_pairs, groups="layers")
    except (ValueError, MemoryError, RuntimeError) as error:  # the level stands anyway
        print(f"{PROBE_PLOT} could not be drawn: {error}", file=sys.stderr)
    else:
        probe.plot(output / PROBE_PLOT, class_names=model.config.id2label)


def _result(
    stored: dict[str, Any], settings: Settings, splits: Splits, output: Path, given: dict[str, Any]
) -> TrainResult:
    log, found, level = StoredRun(output).events(), stored.get("search"), stored.get("flood_level")
    if found and level is None and settings.method != SEARCH:  # its readings serve as a search
        found = choose_level(log, settings.rule, settings.patience, len(splits.classes))
    search = command = None
    if found:
        searched = StoredRun(output / FIRST_RUN).events() if settings.method == TWO_RUNS else log
        search = LevelResult(**fields_in(found, LevelResult), history=tuple(readings_in(searched)))
        if level is None and search.level is not None:
            command = _next_command(splits.source, output, given, search.level)
    return TrainResult(
        output,
        settings.method,
        stored["accuracy"],
        stored["validation_loss"],
        stored["train_seconds"],
        level,
        reversed_steps(log),
        search,
        command,
        splits.validation,
    )


def _next_command(source: DataSource, output: Path, given: dict[str, Any], level: float) -> str:
    """Return a command for the shell or, where the data is in memory, a call."""
    dropped = METHOD_DEFAULTS[SEARCH].keys() - METHOD_DEFAULTS["flooding"].keys()
    dropped |= {"overwrite", "checkpoint_every", "class_pairs"}
    beside = output.resolve() if output.name in ("", "..") else output
    options = {name: value for name, value in given.items() if name not in dropped} | {
        "method": "flooding",
        "level": float(f"{level:.3g}"),
        "output": beside.with_name(f"{beside.name}-{level:.3g}"),
    }
    files = {"file": source.file, "validation_file": source.validation_file}
    files = {name: file for name, file in files.items() if file is not None}
    if all(isinstance(file, Path) for file in files.values()):
        return shlex.join(["floodingx", "train", *as_flags(files | options)])
    keywords = [f"{k}={str(v) if isinstance(v, Path) else v!r}" for k, v in options.items()]
    arguments = ["data"] * ("file" in files) + ["validation=validation"] * (
        "validation_file" in files
    )
    return f"train({', '.join(arguments + keywords)})"
