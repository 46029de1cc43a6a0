"""A run's files. Each is replaced whole or cut back on resuming, so a kill loses only time."""

import contextlib
import importlib.metadata
import json
import math
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout

from floodingx_ext._state import check_state, header
from floodingx_ext.finetune._data.splits import Splits
from floodingx_ext.finetune._settings import Settings, flag

SETTINGS, LOG, CHECKPOINT, RESULT = "settings.json", "log.jsonl", "checkpoint.pt", "result.json"
PLOT = "search.png"
_LOCK, _UNFINISHED = ".lock", ".unfinished"


class RunFolder:
    def __init__(self, path: Path, settings: Settings, splits: Splits, overwrite: bool):
        self.path, self._overwrite = path, overwrite
        self._description = {
            **header("RunSettings", 1),
            "settings": settings.applicable(),
            "data": splits.describe(),
            "versions": _versions(),
        }
        if Path(settings.model).resolve() == path.resolve():
            raise ValueError(f"--output {path} is the folder of --model. Choose another.")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second process out. The lock ends with this process, however that ends."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--output {self.path} is a file, but must be a folder.")
        others = {entry.name for entry in self.path.glob("*")} - {_LOCK, _UNFINISHED}
        if others and SETTINGS not in others:
            raise ValueError(
                f"--output {self.path} holds files that are not a run's, such as {min(others)}. "
                "Choose a new or empty folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / _LOCK, timeout=0):
                yield
        except Timeout:
            raise ValueError(f"--output {self.path} is in use by a run that is going on.") from None

    def finished_result(self) -> dict[str, Any] | None:
        """Refuse the folder of another run. Return the result if this one is complete."""
        if not (self.path / SETTINGS).exists():
            return None
        stored = self._read_json(SETTINGS, "RunSettings", ["settings", "data"])
        if self._overwrite:
            return None
        if differences := _differences(stored, self._description):
            raise ValueError(
                f"--output {self.path} holds another run: {'; '.join(differences)}. "
                "Choose another folder, or pass --overwrite to replace that run."
            )
        if not (self.path / RESULT).exists():
            return None
        (self.path / CHECKPOINT).unlink(missing_ok=True)
        return self._read_json(RESULT, "RunResult", ["files"])

    def begin(self) -> dict[str, Any] | None:
        """Return the checkpoint to resume from, if there is one, with the log cut back to it."""
        if self._overwrite:
            self._discard()
        if not (self.path / CHECKPOINT).exists():
            self._write_json(SETTINGS, self._description)
            (self.path / LOG).write_bytes(b"")
            self.log({"event": "start", **header("RunLog", 1)})
            return None
        with self._reading(CHECKPOINT):
            checkpoint: dict[str, Any] = torch.load(self.path / CHECKPOINT, map_location="cpu")
            check_state(checkpoint, "RunCheckpoint", 1, ["log_bytes", "learner", "seconds"])
        with (self.path / LOG).open("ab") as log:
            log.truncate(min(checkpoint["log_bytes"], log.tell()))
        return checkpoint

    def _discard(self) -> None:
        """Remove a run's own files, and none that the user has put beside them."""
        names = [CHECKPOINT, RESULT, PLOT]
        with contextlib.suppress(ValueError, FileNotFoundError):
            names += self._read_json(RESULT, "RunResult", ["files"])["files"]
        for name in names:
            if (path := self.path / Path(name).name).is_file():
                path.unlink()

    def log(self, event: dict[str, Any]) -> None:
        with (self.path / LOG).open("a", encoding="utf-8") as log:
            log.write(json.dumps(_without_nan(event)) + "\n")

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with (self.path / LOG).open("ab") as log:
            os.fsync(log.fileno())
            state = {**header("RunCheckpoint", 1), "log_bytes": log.tell(), **state}
        self._write(CHECKPOINT, lambda file: torch.save(state, file))

    def finish(self, save_files: Callable[[Path], None], result: dict[str, Any]) -> dict[str, Any]:
        """Save the model. The result comes last: it is what marks a run as finished."""
        staging = self.path / _UNFINISHED
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        save_files(staging)
        files = sorted(path.name for path in staging.iterdir() if path.is_file())
        for name in files:
            with (staging / name).open("ab") as file:
                os.fsync(file.fileno())
            (staging / name).replace(self.path / name)
        result = _without_nan({**header("RunResult", 1), **result, "files": files})
        self._write_json(RESULT, result)
        (self.path / CHECKPOINT).unlink(missing_ok=True)
        return result

    def _write(self, name: str, write: Callable[[IO[bytes]], object]) -> None:
        staging = self.path / _UNFINISHED
        staging.mkdir(exist_ok=True)
        try:
            with (staging / name).open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            (staging / name).replace(self.path / name)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
            raise OSError(f"{self.path / name} could not be written: {error}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, lambda file: file.write(f"{json.dumps(content, indent=2)}\n".encode()))

    def _read_json(self, name: str, kind: str, fields: list[str]) -> dict[str, Any]:
        with self._reading(name):
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
            check_state(content, kind, 1, fields)
        return content

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{self.path / name} cannot be read as a run's: {error}") from None


def _differences(stored: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    # Only what both have is compared, so a setting that a later release adds breaks no resume.
    found = [
        f"its {flag(name)} is {stored['settings'][name]}, not {value}"
        for name, value in ours["settings"].items()
        if stored["settings"].get(name, value) != value
    ]
    return found + [
        f"its {split} rows differ ({stored['data'][split]['rows']} from "
        f"{stored['data'][split]['source']})"
        for split, data in ours["data"].items()
        if stored["data"][split]["sha256"] != data["sha256"]
    ]


def _without_nan(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


def _versions() -> dict[str, str]:
    versions = {}
    for package in ("floodingx_ext", "torch", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a checkout
            versions[package] = importlib.metadata.version(package)
    return versions
