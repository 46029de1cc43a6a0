"""The one training loop: steps, validation, the log, checkpoints and the saved model."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from floodingx_ext._runs import Progress
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods.plain import Event
from floodingx_ext.finetune._train.run_folder import RunFolder

LOG_EVERY = 50
_CHECKPOINT_SECONDS = 60
_WORK_PER_CHECKPOINT = 20  # so that saving takes at most 5% of the time
_BYTES_PER_TOKEN, _BYTES_OF_SMALL_FILES = 150, 1 << 16  # more than saving takes beside the weights


class Loop:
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
                if self._is_epoch_end():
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
