"""Spells out a call that the user may want to make next."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext._options import flag

_ARGUMENTS = {"file": "data", "validation_file": "validation"}


def beside(folder: Path, suffix: str) -> Path:
    folder = folder.resolve() if folder.name in ("", "..") else folder
    return folder.with_name(f"{folder.name}-{suffix}")


def call_text(
    name: str, files: Mapping[str, Any], options: Mapping[str, Any], models: Sequence[Any] = ()
) -> str:
    """Return a command for the shell or, where data or a model is in memory, a Python call."""
    files = {name: file for name, file in files.items() if file is not None}
    if all(isinstance(each, (str, os.PathLike)) for each in (*files.values(), *models)):
        return shlex.join(
            ["floodingx", name, *map(os.fspath, models), *_flags({**files, **options})]
        )
    values = {_ARGUMENTS[name]: file for name, file in files.items()} | dict(options)
    if models:
        values["models"] = list(models)
    return f"{name}({', '.join(f'{key}={_literal(key, value)}' for key, value in values.items())})"


def _literal(name: str, value: Any) -> str:
    """What is in memory goes by the name of its argument."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return repr(value) if isinstance(value, (str, int, float, tuple)) else name


def _flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        values = value if isinstance(value, tuple) else [value]
        items = [
            "=".join(v) if isinstance(v, tuple) else "tab" if v == "\t" else str(v) for v in values
        ]
        if any(item.startswith("-") for item in items):
            words += [f"{flag(name)}={item}" for item in items]
        else:
            words += [flag(name), *items]
    return words
