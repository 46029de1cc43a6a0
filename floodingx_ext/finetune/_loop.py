"""The one training loop: steps, validation, the log, checkpoints and the saved model."""

import contextlib
import dataclasses
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from floodingx_ext import _edits
from floodingx_ext._flooding import RISE, draw_search
from floodingx_ext._runs import SETTINGS, Processes, Progress
from floodingx_ext._utils import is_out_of_memory
from floodingx_ext.data import Splits
from floodingx_ext.finetune._classifier import load_classifier
from floodingx_ext.finetune._editing import editor_for
from floodingx_ext.finetune._job import Job
from floodingx_ext.finetune._learner import Learner
from floodingx_ext.finetune._level import Log, choose_level
from floodingx_ext.finetune._methods import (
    METHODS,
    FirstRun,
    LossSearch,
    PlainWithSearch,
    SecondRun,
)
from floodingx_ext.finetune._methods.plain import Event, Method
from floodingx_ext.finetune._run_folder import FIRST_RUN, LOSS_SEARCH, PLOT, RunFolder
from floodingx_ext.finetune._schedule import Schedule
from floodingx_ext.finetune._settings import PROBE_SETTINGS, SEARCH, Settings
from floodingx_ext.finetune._stored_run import StoredRun

LOG_EVERY = 50
_CHECKPOINT_SECONDS = 60
_WORK_PER_CHECKPOINT = 20  # so that saving takes at most 5% of the time
_BYTES_PER_TOKEN, _BYTES_OF_SMALL_FILES = 150, 1 << 16  # more than saving takes beside the weights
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
        return _Loop(learner, folder, checkpoint, checkpoint_every).run()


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


class _Loop:
    def __init__(
        self,
        learner: Learner,
        folder: RunFolder,
        checkpoint: dict[str, Any] | None,
        checkpoint_every: int | None,
    ):
        self._learner, self._job, self._folder = learner, learner.job, folder
        self._checkpoint_every = checkpoint_every
        self._next_checkpoint = time.monotonic() + _CHECKPOINT_SECONDS
        self._seconds = 0.0  # in steps, probes included
        if checkpoint is not None:
            learner.load_state_dict(checkpoint["learner"])
            self._seconds = checkpoint["seconds"]
        self._progress = Progress(
            self._job.schedule.steps, learner.steps_done, self._job.processes.is_rank_zero
        )

    def run(self) -> dict[str, Any]:
        learner, job = self._learner, self._job
        self._introduce()
        room = (
            self._folder.room_kept(self._model_bytes())
            if job.processes.is_rank_zero
            else contextlib.nullcontext()
        )
        with contextlib.closing(self._progress), room, _stop_requests() as stop:
            while True:
                self._step()
                if learner.steps_done == job.schedule.steps or learner.method.is_done():
                    break
                if self._is_epoch_end() and not learner.method.validates_itself:
                    self._record({"event": "validation", **job.validate()})
                must_stop = job.processes.total(stop.is_set())[0] > 0
                if job.processes.is_rank_zero and (must_stop or self._is_checkpoint_due()):
                    self._save_checkpoint()
                if must_stop:
                    job.processes.total(0)  # torchrun ends rank 0 as soon as another process exits
                    self._progress.say(
                        f"Stopped after step {learner.steps_done}. The same command resumes, "
                        "without --overwrite."
                    )
                    raise KeyboardInterrupt
            scores = job.validate()
            self._record({"event": "validation", **scores})
        outcome = learner.method.outcome()
        result = {
            "steps": learner.steps_done,
            "train_seconds": round(self._seconds + outcome.get("search_seconds", 0), 3),
            "device": job.processes.device.type,
            "processes": job.processes.size,
            "max_length": job.classifier.max_length,
            **scores,
            **outcome,
        }
        return job.processes.from_rank_zero(lambda: self._folder.finish(self._save_model, result))

    def _introduce(self) -> None:
        job, say, device = self._job, self._progress.say, self._job.processes.device.type
        say(
            f"{job.settings.recipe} on {job.settings.model}: {job.schedule.steps:,} steps of "
            f"{job.settings.batch_size} rows, on {job.processes.size} x {device}."
        )
        if job.schedule.warmup_was_cut:
            say(f"A warm-up of {job.settings.warmup} steps is longer than the run; it takes 10%.")
        if share := job.classifier.truncated_share(job.splits.train):
            say(f"About {share:.1%} of the rows are cut to {job.classifier.max_length} tokens.")
        if self._learner.steps_done:
            say(f"Resuming after step {self._learner.steps_done}.")

    def _step(self) -> None:
        started = time.monotonic()
        events = self._learner.step()
        self._seconds += time.monotonic() - started
        self._progress.advance_to(self._learner.steps_done)
        for event in events:
            self._record(event)
        if self._is_epoch_end() or self._learner.steps_done % LOG_EVERY == 0:
            self._record({"event": "train", **self._learner.metrics()}, self._is_epoch_end())

    def _is_epoch_end(self) -> bool:
        return self._learner.steps_done % self._job.schedule.steps_per_epoch == 0

    def _record(self, event: Event, is_shown: bool = True) -> None:
        if not self._job.processes.is_rank_zero:
            return
        step = self._learner.steps_done
        epoch = round(step / self._job.schedule.steps_per_epoch, 4)
        self._folder.log({"event": event["event"], "step": step, "epoch": epoch, **event})
        if event["event"] == "level":
            self._progress.say(
                f"Flooding at {event['level']:.3g} from here. {event['explanation']}"
            )
        elif is_shown:
            self._progress.report(event)

    def _is_checkpoint_due(self) -> bool:
        if self._checkpoint_every is not None:
            return self._learner.steps_done % self._checkpoint_every == 0
        return time.monotonic() >= self._next_checkpoint

    def _save_checkpoint(self) -> None:
        started = time.monotonic()
        state = {"learner": self._learner.state_dict(), "seconds": self._seconds}
        try:
            self._folder.save_checkpoint(state)
        except OSError as error:  # the run can still finish, in the room that is kept for it
            self._progress.say(f"Warning: this checkpoint is left out. {error}")
        now = time.monotonic()
        pause = max(_CHECKPOINT_SECONDS, _WORK_PER_CHECKPOINT * (now - started))
        self._next_checkpoint = now + pause

    def _model_bytes(self) -> int:
        classifier = self._job.classifier
        weights = sum(parameter.nbytes for parameter in classifier.model.parameters())
        tokenizer = _BYTES_PER_TOKEN * len(classifier.tokenizer)
        return _BYTES_OF_SMALL_FILES + (weights + tokenizer) * self._learner.method.keeps_model

    def _save_model(self, path: Path) -> None:
        if not self._learner.method.keeps_model:
            return
        classifier = self._job.classifier
        classifier.model.save_pretrained(path)
        classifier.tokenizer.model_max_length = classifier.max_length
        # They name the base model's files, and transformers leaves out only some of them.
        arguments = classifier.tokenizer.init_kwargs
        for name in [name for name in arguments if name.endswith(("_file", "_path", "_dir"))]:
            del arguments[name]
        classifier.tokenizer.save_pretrained(path)


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a request to stop after this step. A second Ctrl-C is not."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, request))
        yield requested
