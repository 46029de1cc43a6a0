"""A folder that one process writes at a time, in files that are replaced whole."""

import contextlib
import importlib.metadata
import json
import math
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from floodingx_ext._options import flag
from floodingx_ext._utils import __version__, check_state

SETTINGS, RESULT = "settings.json", "result.json"
_LOCK, _STAGING = ".lock", ".unfinished"


class FolderInUseError(ValueError):
    pass


class NeedsOverwriteError(ValueError):
    pass


class OutputFolder:
    def __init__(self, path: Path):
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second process out. The lock ends with this process, however that ends."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--output {self.path} is a file, but must be a folder.")
        others = {entry.name for entry in self.path.glob("*")} - {_LOCK, _STAGING}
        if others and SETTINGS not in others:
            raise ValueError(
                f"--output {self.path} holds files that are not a run's, such as {min(others)}. "
                "Choose a new or empty folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise FolderInUseError(f"--output {self.path} is in use by another process.") from None
        with lock:
            yield

    def refuse_other_run(
        self, stored: dict[str, Any], ours: dict[str, Any], other_differences: list[str]
    ) -> None:
        # Only what both have is compared, so a setting that a later release adds breaks no resume.
        differences = [
            f"its {flag(name)} is {stored[name]}, not {value}"
            for name, value in ours.items()
            if stored.get(name, value) != value
        ]
        if differences := differences + other_differences:
            raise NeedsOverwriteError(
                f"--output {self.path} holds another run: {'; '.join(differences)}. "
                "Choose another folder, or pass --overwrite to replace that run."
            )

    def write_files(self, write: Callable[[Path], object]) -> list[str]:
        """Let ``write`` fill an empty folder, then move its files in. Return their names."""
        staging = self.path / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            with self.writing():
                staging.mkdir()
                write(staging)
                names = sorted(path.name for path in staging.iterdir() if path.is_file())
                for name in names:
                    with (staging / name).open("ab") as file:
                        os.fsync(file.fileno())
                    (staging / name).replace(self.path / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return names

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch and safetensors each report a full disk in their own way
            raise OSError(
                f"{self.path} could not be written to: {error}. If there is not enough disk space "
                "or quota, make room. The same command then goes on from what is stored."
            ) from error

    def write_text(self, name: str, text: str) -> None:
        self.write_files(lambda staging: (staging / name).write_bytes(text.encode()))

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write_text(name, json.dumps(content, indent=2) + "\n")

    def read_json(self, name: str | Path, kind: str, fields: list[str]) -> dict[str, Any]:
        with self.reading(name):
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
            check_state(content, kind, 1, fields)
        return content

    def read_json_lines(self, name: str) -> list[dict[str, Any]]:
        with self.reading(name):
            return list(map(json.loads, (self.path / name).read_bytes().split(b"\n")[:-1]))

    @contextlib.contextmanager
    def reading(self, name: str | Path, advice: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            kind = NeedsOverwriteError if advice else ValueError
            raise kind(f"{self.path / name} cannot be read: {error}{advice}") from None


def without_nan(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


def versions(*others: str) -> dict[str, str]:
    packages = ("torch", "transformers", *others)
    return {"floodingx_ext": __version__} | {p: importlib.metadata.version(p) for p in packages}
