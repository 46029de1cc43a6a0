"""``train`` and ``find_level``, which the commands of those names call."""

import dataclasses
import itertools
import sys
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from floodingx_ext._flooding import RISE, TURN, LevelResult
from floodingx_ext._options import ON_OR_OFF, Parsed, Signature, option
from floodingx_ext._probe import probe_accordance
from floodingx_ext._runs import (
    Processes,
    RunKeywords,
    RunOptions,
    as_a_guest,
    beside,
    call_text,
    joined_processes,
)
from floodingx_ext.data import DATA_SECTIONS, DataSource, SplitKeywords, Splits
from floodingx_ext.finetune._train.level import readings_in, reversed_steps
from floodingx_ext.finetune._train.probing import probe_loss, probe_rows
from floodingx_ext.finetune._train.result import TrainResult
from floodingx_ext.finetune._train.run_folder import PLOT, PROBE_PLOT
from floodingx_ext.finetune._train.runs import make_job, run_training
from floodingx_ext.finetune._train.settings import (
    PROBE_SETTINGS,
    SEARCH,
    TWO_RUNS,
    EditKeywords,
    MethodKeywords,
    SettingKeywords,
    Settings,
    WordNetKeywords,
    WordNetPaths,
    settings_for,
)
from floodingx_ext.finetune._train.stored_run import FIRST_RUN, StoredRun, split_rules, stored_rule

_MOST_CLASSES_TO_PAIR = 8


@dataclasses.dataclass(frozen=True)
class _Plots:
    class_pairs: bool | None = option(
        ON_OR_OFF,
        help="Whether to draw the accordance of every two classes, which holds two gradients per "
        f"class in memory (default: for up to {_MOST_CLASSES_TO_PAIR} classes).",
    )


class _OneRunKeywords(
    SplitKeywords, SettingKeywords, EditKeywords, WordNetKeywords, RunKeywords, total=False
):
    seed: int | None
    checkpoint_every: int | None


class TrainKeywords(_OneRunKeywords, MethodKeywords, total=False):
    method: str | None


class SearchKeywords(_OneRunKeywords, total=False):
    class_pairs: bool | None


_SECTIONS = {**DATA_SECTIONS, "training": Settings, "WordNet": WordNetPaths, "the run": RunOptions}
TRAIN = Signature("train", TrainKeywords, _SECTIONS)
FIND_LEVEL = Signature("find_level", SearchKeywords, {**_SECTIONS, "the plots": _Plots})


def train(
    data: Any = None, *, validation: Any = None, **options: Unpack[TrainKeywords]
) -> TrainResult:
    """Fine-tune a text classifier, or resume the run that is in ``output``.

    ``data`` and ``validation`` are each a path, a DataFrame or a ``datasets.Dataset``. Every other
    flag of ``floodingx train`` is a keyword of the same name, with the same default::

        train(frame, method="flooding-x-two-runs", model="distilbert-base-uncased", epochs=5)
    """
    parsed = TRAIN.parse(options)
    usual = Settings.method
    if "level" in parsed.given:
        usual = "flooding"
    elif "edits" in parsed.given and not parsed.given.keys() & PROBE_SETTINGS:
        usual = "plain"
    return _carry_out(parsed.given.get("method", usual), data, validation, parsed)


def find_level(
    data: Any = None, *, validation: Any = None, **options: Unpack[SearchKeywords]
) -> TrainResult:
    """Train once without flooding, and return the flood level as ``result.search.level``.

    It takes the arguments of :func:`train`, but for the method's, and also ``class_pairs``.
    """
    return _carry_out(SEARCH, data, validation, FIND_LEVEL.parse(options))


def _carry_out(method: str, data: Any, validation: Any, parsed: Parsed) -> TrainResult:
    settings, run = settings_for(method, parsed), parsed.make(RunOptions)
    source = DataSource.of(data, validation, parsed)
    output = run.output or Path("runs", f"{source.name}-{settings.recipe}")
    processes = joined_processes(run.device)
    if not run.overwrite:
        kept = processes.from_rank_zero(lambda: stored_rule(output))
        settings = settings_for(method, parsed.with_defaults(kept))
    rules = processes.from_rank_zero(lambda: split_rules(settings.model, [output], run.overwrite))
    splits = rules.load(source)
    with as_a_guest(processes.device):
        if processes.is_rank_zero:
            for role, examples in (("Training", splits.train), ("Validation", splits.validation)):
                print(examples.summary(f"{role}, from {examples.source}"), file=sys.stderr)
        stored = run_training(
            settings,
            splits,
            output,
            processes,
            overwrite=run.overwrite,
            checkpoint_every=run.checkpoint_every,
        )
        if processes.is_rank_zero and stored.get("was_finished"):
            print(f"{output} already holds this run, finished.", file=sys.stderr)
        result = processes.from_rank_zero(lambda: _result(stored, settings, splits, output))
        if result.search and result.flood_level is None:
            command = _next_command(source, output, parsed, settings, result.search)
            result = dataclasses.replace(result, next_command=command)
        if method == SEARCH and result.search and processes.is_rank_zero:
            result.search.plot(output / PLOT)
            _draw_last_probe(settings, splits, output, processes, parsed.make(_Plots).class_pairs)
        return result


def _draw_last_probe(
    settings: Settings, splits: Splits, output: Path, processes: Processes, class_pairs: bool | None
) -> None:
    job = make_job(dataclasses.replace(settings, model=str(output)), splits, processes)
    model, batches = job.classifier.model, itertools.islice(probe_rows(job), settings.probe_batches)
    if class_pairs is None:
        class_pairs = len(splits.classes) <= _MOST_CLASSES_TO_PAIR
    try:
        probe = probe_accordance(
            model, probe_loss(job), batches, class_pairs=class_pairs, groups="layers"
        )
    except (ValueError, MemoryError, RuntimeError) as error:  # the level stands anyway
        print(f"{PROBE_PLOT} could not be drawn: {error}", file=sys.stderr)
    else:
        probe.plot(output / PROBE_PLOT, class_names=model.config.id2label)


def _result(
    stored: dict[str, Any], settings: Settings, splits: Splits, output: Path
) -> TrainResult:
    log, found, level = StoredRun(output).events(), stored.get("search"), stored.get("flood_level")
    search, first = None, StoredRun(output / FIRST_RUN)
    if found:
        searched = first.events() if first.is_run() else log
        figures = {name: value for name, value in found.items() if name != "rule"}
        search = LevelResult(**figures, history=tuple(readings_in(searched)))
    return TrainResult(
        output=output,
        method=settings.method,
        accuracy=stored["accuracy"],
        validation_loss=stored["validation_loss"],
        train_seconds=stored["train_seconds"],
        flood_level=level,
        reversed_steps=reversed_steps(log),
        search=search,
        next_command=None,
        validation=splits.validation,
    )


def _next_command(
    source: DataSource, output: Path, parsed: Parsed, settings: Settings, search: LevelResult
) -> str:
    """Return a command for the shell or, where the data is in memory, a call."""
    command = "train"
    parsed = parsed.without({"method", "overwrite", "checkpoint_every", "class_pairs"})
    if search.level is not None:
        options = {**parsed.without(PROBE_SETTINGS).given, "method": "flooding"}
        options["level"] = float(suffix := f"{search.level:.3g}")
    elif search.low is None and settings.rule in (TURN, RISE):
        options = {**parsed.given, "method": TWO_RUNS, "epochs": 3 * settings.epochs}
        suffix = f"{3 * settings.epochs}-epochs"
    else:
        command, suffix = "compare", "sweep"
        options = {
            **parsed.without(["seed", "rule"]).given,
            "levels": "auto",
            "seeds": settings.seed,
        }
        options["group_by_length"] = settings.group_by_length  # so that it finds this range again
    files = {"file": source.file, "validation_file": source.validation_file}
    return call_text(command, files, options | {"output": beside(output, suffix)})
