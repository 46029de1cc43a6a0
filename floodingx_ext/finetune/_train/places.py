"""Lets a run find its data and its base model again, without storing their paths.

A place is one byte of the hash of each name in a path, and then a hash of the whole path. A byte
does not give a name away, but on the machine that has the path it narrows each folder's entries
to one or two. Only someone who guesses the whole path can confirm it.
"""

import hashlib
import os
import string
import textwrap
from pathlib import Path


def digest(text: str) -> str:
    # Some file systems list a name in another case than it was typed in.
    return hashlib.blake2b(os.fsencode(text.casefold()), digest_size=6).hexdigest()


def place_of(path: Path) -> str:
    path = path.resolve()
    hints = "".join(digest(name)[:2] for name in path.parts[1:])
    return f"{hints}-{digest(str(path))}"


def find(place: str) -> Path | None:
    """Return the path, if it exists on this machine."""
    hints, _, whole = place.partition("-")
    drives = [f"{letter}:/" for letter in string.ascii_uppercase if os.name == "nt"]
    found = [Path(root) for root in (Path.cwd().anchor, *drives)]
    for hint in textwrap.wrap(hints, 2):
        entries = [entry for folder in found for entry in _entries(folder)]
        matching = [entry for entry in entries if digest(entry.name).startswith(hint)]
        found = [entry for entry in matching if not os.path.islink(entry)]
    return next((path for path in found if digest(str(path)) == whole), None)


def _entries(folder: Path) -> set[Path]:
    try:
        return set(folder.iterdir())
    except OSError:  # on a shared machine, users may pass through /home but not list it
        own = (Path.cwd(), Path(os.path.expanduser("~")).resolve())
        return {path for end in own for path in (end, *end.parents) if path.parent == folder}
