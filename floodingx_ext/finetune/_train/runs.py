"""Starts a run, resumes it or finds it finished, with any search that it needs first."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from floodingx_ext import _edits
from floodingx_ext._flooding import RISE, draw_search
from floodingx_ext._runs import SETTINGS, Processes
from floodingx_ext._utils import is_out_of_memory
from floodingx_ext.data import Splits
from floodingx_ext.finetune._train.classifier import load_classifier
from floodingx_ext.finetune._train.editing import editor_for
from floodingx_ext.finetune._train.job import Job
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.level import Log, choose_level
from floodingx_ext.finetune._train.loop import Loop
from floodingx_ext.finetune._train.methods import (
    METHODS,
    FirstRun,
    LossSearch,
    PlainWithSearch,
    SecondRun,
)
from floodingx_ext.finetune._train.methods.plain import Method
from floodingx_ext.finetune._train.run_folder import FIRST_RUN, LOSS_SEARCH, PLOT, RunFolder
from floodingx_ext.finetune._train.schedule import Schedule
from floodingx_ext.finetune._train.settings import PROBE_SETTINGS, SEARCH, Settings
from floodingx_ext.finetune._train.stored_run import StoredRun

_NO_TURN = "Accordance gave no level, so one more run looks for it on held-out training rows."


class SharedSearch(NamedTuple):
    """A plain run takes the readings for a sweep, or for the second run of Flooding-X."""

    plain: Path
    settings: Settings  # those of the probe count


def make_job(settings: Settings, splits: Splits, processes: Processes) -> Job:
    schedule, editor = Schedule(settings, len(splits.train)), editor_for(settings, splits.train)
    processes.seed(schedule.seed("head"))
    classifier = load_classifier(settings, splits.classes, processes.device)
    return Job(settings, splits, schedule, classifier, processes, editor)


def run_training(
    settings: Settings,
    splits: Splits,
    output: Path,
    processes: Processes,
    *,
    overwrite: bool = False,
    checkpoint_every: int | None = None,
    method_type: type[Method] | None = None,
    shared: SharedSearch | None = None,
) -> dict[str, Any]:
    """Start the run in ``output``, resume it, or find it finished. Return its result."""
    folder = RunFolder(output, settings, splits, overwrite)
    with (
        folder.locked() if processes.is_rank_zero else contextlib.nullcontext(),
        _memory_advice(processes),
    ):
        if (result := processes.from_rank_zero(folder.finished_result)) is not None:
            return {**result, "was_finished": True}
        if shared and settings.method == "plain":
            probing = {name: getattr(shared.settings, name) for name in PROBE_SETTINGS}
            settings, method_type = dataclasses.replace(settings, **probing), PlainWithSearch
        # Before the folder changes: a mistyped model must not cost the run that it was to replace.
        learner = Learner(
            make_job(settings, splits, processes), method_type or METHODS[settings.method]
        )
        checkpoint = processes.from_rank_zero(folder.begin)
        if isinstance(learner.method, SecondRun):
            learner.method.adopt(*_first_run(learner.job, output, checkpoint_every, shared))
        return Loop(learner, folder, checkpoint, checkpoint_every).run()


@contextlib.contextmanager
def _memory_advice(processes: Processes) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(
            f"{processes.device} ran out of memory. Set --micro-batch-size, or lower --max-length."
        ) from error


def run_search(
    settings: Settings,
    splits: Splits,
    path: Path,
    processes: Processes,
    shared: SharedSearch | None,
    *,
    overwrite: bool = False,
    checkpoint_every: int | None = None,
) -> dict[str, Any]:
    """Return the readings of an unflooded run. It trains only if the plain run took none."""
    settings = dataclasses.replace(settings, method=SEARCH)
    if shared and (overwrite or not (path / SETTINGS).exists()):
        folder = RunFolder(path, settings, splits, overwrite)
        if _copy_search(StoredRun(shared.plain), folder, settings):
            return folder.result()
    return run_training(
        settings,
        splits,
        path,
        processes,
        overwrite=overwrite,
        checkpoint_every=checkpoint_every,
        method_type=FirstRun,
    )


def _first_run(
    job: Job, output: Path, checkpoint_every: int | None, shared: SharedSearch | None
) -> tuple[dict[str, Any], float]:
    """Return the level that the search gives, and the seconds that it took."""
    settings, path = dataclasses.replace(job.settings, method=SEARCH), output / FIRST_RUN
    first = run_search(
        settings, job.splits, path, job.processes, shared, checkpoint_every=checkpoint_every
    )
    seconds, on_rank_zero = first["train_seconds"], job.processes.from_rank_zero
    log = on_rank_zero(StoredRun(path).events)

    def level_with(scored: Log) -> dict[str, Any]:
        return choose_level(log, scored, settings.rule, settings.patience, len(job.splits.classes))

    search = level_with([])
    has_fallback = settings.rule != RISE and len(first["readings"]) > 1
    needs_loss = has_fallback and search["source"] != "accordance"
    if on_rank_zero(lambda: "trained_on" not in StoredRun(output).description()):
        search = level_with(log)  # an earlier release has begun to flood at this level
    elif needs_loss and (inner := job.splits.within_training()):
        # The validation rows judge the model, so their loss must not choose its level.
        if job.processes.is_rank_zero:
            print(_NO_TURN, file=sys.stderr)
        seconds += run_training(
            settings,
            inner,
            output / LOSS_SEARCH,
            job.processes,
            checkpoint_every=checkpoint_every,
            method_type=LossSearch,
        )["train_seconds"]
        search = level_with(on_rank_zero(StoredRun(output / LOSS_SEARCH).events))
        search["explanation"] += " Validation loss was that of held-out training rows."

    def announce() -> None:
        draw_search(first["readings"], search, output / PLOT)
        opening = "No level" if search["level"] is None else f"Flooding at {search['level']:.3g}"
        print(f"{opening}. {search['explanation']}", file=sys.stderr)

    on_rank_zero(announce)
    return search, seconds


def _copy_search(plain: StoredRun, target: RunFolder, settings: Settings) -> bool:
    """Store the plain run's readings as a finished first run, if it took the right ones."""
    result = plain.result() if plain.is_finished() else {}
    found = result.pop("shared_search", None)
    if not found or plain.description()["edit_set"] not in (None, _edits.VERSION):
        return False
    if any(found[name] != getattr(settings, name) for name in PROBE_SETTINGS):
        return False
    with target.locked():
        target.begin()
        for event in plain.events()[1:]:
            target.log(event)
        outcome = {name: found[name] for name in ("search", "readings", "train_seconds")}
        target.finish(lambda _: None, result | outcome)
    return True
