"""Chooses parameters by name."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import TypeVar

Name = TypeVar("Name")


def matching(names: Sequence[Name], pattern: object) -> list[Name]:
    """Return the name that equals ``pattern``, or else those that it covers.

    ``"encoder.layer.1"`` covers that module but not layer 10, and ``"*.bias"`` is a shell pattern.
    """
    if exact := [name for name in names if name == pattern]:
        return exact
    if not isinstance(pattern, str):
        return []
    forms = [pattern, f"{pattern.removesuffix('.')}.*"]
    return [name for name in names if any(fnmatch.fnmatchcase(str(name), form) for form in forms)]


def chosen_names(names: Sequence[str], patterns: str | Iterable[str], argument: str) -> list[str]:
    chosen: dict[str, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := matching(names, pattern)):
            raise ValueError(
                f"{argument} names {pattern!r}, which covers nothing that the model trains. Its "
                f"parameters run from {names[0]!r} to {names[-1]!r}."
            )
        chosen |= dict.fromkeys(found)
    if not chosen:
        raise ValueError(f"{argument} is empty, but must hold names, prefixes or patterns.")
    return list(chosen)
