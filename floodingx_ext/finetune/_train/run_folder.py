"""A training run's files. The log is cut back to the checkpoint, so a kill loses only time."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from floodingx_ext._runs import RESULT, SETTINGS, NeedsOverwriteError, without_nan
from floodingx_ext._utils import check_state, header
from floodingx_ext.data import Splits
from floodingx_ext.finetune._train.description import describe, has_base_model, private_part
from floodingx_ext.finetune._train.settings import Settings
from floodingx_ext.finetune._train.stored_run import FIRST_RUN, LOG, StoredRun

CHECKPOINT, PLOT = "checkpoint.pt", "search.png"
PROBE_PLOT = "accordance.png"
_RESERVE = ".reserved"


class RunFolder(StoredRun):
    def __init__(self, path: Path, settings: Settings, splits: Splits, overwrite: bool):
        super().__init__(path)
        self.overwrite = overwrite
        self._unwritten_log = b""
        self._settings, self._description = settings, describe(settings, splits)
        self._private = private_part(settings, splits)
        if Path(settings.model).resolve() == path.resolve():
            raise ValueError(f"--output {path} is the folder of --model. Choose another.")

    def finished_result(self) -> dict[str, Any] | None:
        """Refuse the folder of another run. Return the result if this one is complete."""
        if not (self.path / SETTINGS).exists():
            return None
        stored = self.description()
        if self.overwrite:
            return None
        other_rows = [
            f"its {split} rows differ ({theirs['rows']} from {theirs['source']})"
            for split, theirs in stored["data"].items()
            if theirs["sha256"] != self._description["data"][split]["sha256"]
        ]
        ours = self._settings.applicable()
        if has_base_model(stored, self._settings.model):
            del ours["model"]
        self.refuse_other_run(stored["settings"], ours, other_rows)
        if not self.is_finished():
            if stored["edit_set"] != self._description["edit_set"]:
                raise NeedsOverwriteError(
                    f"--output {self.path} holds an unfinished run on version {stored['edit_set']} "
                    f"of the edits, but this release makes version {self._description['edit_set']}"
                    ". Delete that folder or pass --overwrite to train it again from the start."
                )
            return None
        (self.path / CHECKPOINT).unlink(missing_ok=True)
        return self.result()

    def begin(self) -> dict[str, Any] | None:
        """Return the checkpoint to resume from, if there is one, with the log cut back to it."""
        if self.overwrite:
            _discard(self)
            if (search := StoredRun(self.path / FIRST_RUN)).is_run():
                _discard(search, LOG, SETTINGS)
        with self.writing():
            self.private_file.write_text(json.dumps(self._private))
        if not (self.path / CHECKPOINT).exists():
            self.write_json(SETTINGS, self._description)
            (self.path / LOG).write_bytes(b"")
            self.log({"event": "start", **header("RunLog", 1)})
            return None
        advice = " To train again from the start, delete that file or pass --overwrite."
        with self.reading(CHECKPOINT, advice):
            _check_archive(self.path / CHECKPOINT)
            checkpoint: dict[str, Any] = torch.load(self.path / CHECKPOINT, map_location="cpu")
            check_state(checkpoint, "RunCheckpoint", 1, ["log_bytes", "learner", "seconds"])
        with (self.path / LOG).open("ab") as log:
            log.truncate(min(checkpoint["log_bytes"], log.tell()))
        return checkpoint

    def log(self, event: dict[str, Any]) -> None:
        self._unwritten_log += f"{json.dumps(without_nan(event))}\n".encode()
        with contextlib.suppress(OSError):  # a full disk is no reason to stop training
            self._write_log()

    def _write_log(self) -> None:
        with self.writing(), (self.path / LOG).open("ab", buffering=0) as log:
            while self._unwritten_log:
                self._unwritten_log = self._unwritten_log[log.write(self._unwritten_log) :]

    @contextlib.contextmanager
    def room_kept(self, size: int) -> Iterator[None]:
        """Hold the disk space for the model while it trains, or fail before any work is done."""
        try:
            with self.writing(), (self.path / _RESERVE).open("wb") as file:
                for start in range(0, size, len(block := bytes(1 << 20))):
                    file.write(block[: size - start])
            yield
        finally:
            (self.path / _RESERVE).unlink(missing_ok=True)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        self._write_log()
        with (self.path / LOG).open("ab") as log:
            os.fsync(log.fileno())
            state = {**header("RunCheckpoint", 1), "log_bytes": log.tell(), **state}
        self.write_files(lambda staging: torch.save(state, staging / CHECKPOINT))

    def finish(self, save_model: Callable[[Path], None], result: dict[str, Any]) -> dict[str, Any]:
        """Save the model. The result comes last: it is what marks a run as finished."""
        self._write_log()
        files = self.write_files(save_model)
        result = without_nan({**header("RunResult", 1), **result, "files": files})
        self.write_json(RESULT, result)
        (self.path / CHECKPOINT).unlink(missing_ok=True)
        return result


def _discard(run: StoredRun, *others: str) -> None:
    """Remove a run's own files, and none that the user has put beside them."""
    names = [CHECKPOINT, RESULT, PLOT, PROBE_PLOT, *others]
    with contextlib.suppress(ValueError, FileNotFoundError):
        names += run.result()["files"]
    for name in names:
        if (path := run.path / Path(name).name).is_file():
            path.unlink()


def _check_archive(path: Path) -> None:
    """``torch.load`` does not look at the checksums that ``torch.save`` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except (zipfile.BadZipFile, OSError, NotImplementedError):
        raise ValueError("it is cut short or damaged.") from None
    if not is_whole:
        raise ValueError("it is damaged, as its checksums show.")
