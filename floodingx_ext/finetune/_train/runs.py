"""Starts a run, resumes it or finds it finished, with any search that it needs first."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from floodingx_ext._flooding import draw_search
from floodingx_ext._runs import Processes
from floodingx_ext._utils import is_out_of_memory
from floodingx_ext.data import Splits
from floodingx_ext.finetune._train.classifier import load_classifier
from floodingx_ext.finetune._train.editing import editor_for
from floodingx_ext.finetune._train.job import Job
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.level import Log, level_in, readings_in
from floodingx_ext.finetune._train.loop import Loop
from floodingx_ext.finetune._train.methods import (
    METHODS,
    FirstRun,
    Search,
    SecondRun,
)
from floodingx_ext.finetune._train.methods.plain import Method
from floodingx_ext.finetune._train.run_folder import PLOT, RunFolder
from floodingx_ext.finetune._train.schedule import Schedule
from floodingx_ext.finetune._train.settings import SEARCH, Settings
from floodingx_ext.finetune._train.stored_run import (
    FIRST_RUN,
    StoredRun,
    stored_rule,
    takes_readings,
)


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
    plain: Path | None = None,
) -> dict[str, Any]:
    """Start the run in ``output``, resume it, or find it finished. Return its result.

    ``plain`` is a run whose readings may save two-run Flooding-X its first.
    """
    folder = RunFolder(output, settings, splits, overwrite)
    with (
        folder.locked() if processes.is_rank_zero else contextlib.nullcontext(),
        _memory_advice(processes),
    ):
        if (result := processes.from_rank_zero(folder.finished_result)) is not None:
            return {**result, "was_finished": True}
        _warn_of_slow_precision(settings.precision, processes)
        usual = Search if settings.takes_readings else METHODS[settings.method]
        # Before the folder changes: a mistyped model must not cost the run that it was to replace.
        learner = Learner(make_job(settings, splits, processes), method_type or usual)
        checkpoint = processes.from_rank_zero(folder.begin)
        if isinstance(learner.method, SecondRun):
            learner.method.adopt(*_first_run(learner.job, output, plain, checkpoint_every))
        return Loop(learner, folder, checkpoint, checkpoint_every).run()


def _warn_of_slow_precision(precision: str, processes: Processes) -> None:
    """Without oneDNN's kernels, half precision is so slow that a run seems to hang."""
    if precision == "fp32" or processes.device.type != "cpu" or not processes.is_rank_zero:
        return
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported", None)
    if not (is_supported and is_supported()):
        print(
            f"Warning: torch has no fast {precision} kernels for this processor, so a step can "
            "take dozens of times as long as with --precision fp32.",
            file=sys.stderr,
        )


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
    plain: Path | None,
    **options: Any,
) -> tuple[Log, float]:
    """Return the log of an unflooded run, and its seconds. It trains unless ``plain`` has one."""
    if plain and takes_readings(plain):
        return StoredRun(plain).events(), 0
    kept = processes.from_rank_zero(lambda: stored_rule(path))
    settings = dataclasses.replace(settings, method=SEARCH, **kept)
    result = run_training(settings, splits, path, processes, method_type=FirstRun, **options)
    return processes.from_rank_zero(StoredRun(path).events), result["train_seconds"]


def _first_run(
    job: Job, output: Path, plain: Path | None, every: int | None
) -> tuple[dict[str, Any], float]:
    """Return the level that the search gives, and the seconds that it took."""
    log, seconds = run_search(
        job.settings, job.splits, output / FIRST_RUN, job.processes, plain, checkpoint_every=every
    )

    def announced() -> dict[str, Any]:
        search = level_in(log, job.settings, len(job.splits.classes))
        for level in filter(None, (own.get("flood_level") for own in StoredRun(output).events())):
            if level != search["level"]:  # a stopped run goes on as it began
                search |= {"level": level, "source": "an earlier release"}
        draw_search(list(map(vars, readings_in(log))), search, output / PLOT)
        opening = "No level" if search["level"] is None else f"Flooding at {search['level']:.3g}"
        print(f"{opening}. {search['explanation']}", file=sys.stderr)
        return search

    return job.processes.from_rank_zero(announced), seconds
