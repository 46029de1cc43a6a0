"""The release's version, and the header of everything that users store."""

from collections.abc import Iterable, Mapping
from typing import Any

__version__ = "0.2.0"


def header(kind: str, version: int) -> dict[str, Any]:
    return {"kind": f"floodingx_ext.{kind}", "format": version}


def check_state(state: object, kind: str, version: int, fields: Iterable[str]) -> None:
    if not isinstance(state, Mapping) or state.get("kind") != header(kind, version)["kind"]:
        raise ValueError(f"state is not the state_dict of a floodingx_ext {kind}.")
    if state.get("format") != version:
        raise ValueError(
            f"state has {kind} format {state.get('format')!r}, but this release reads format "
            f"{version}. Upgrade floodingx_ext."
        )
    if missing := [field for field in fields if field not in state]:
        raise ValueError(f"state is damaged: it lacks {', '.join(map(repr, missing))}.")
