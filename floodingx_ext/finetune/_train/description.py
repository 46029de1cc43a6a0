"""A run's settings.json. The folder may be shared, so it holds neither a text nor a path."""

import base64
import os
from collections.abc import Set
from pathlib import Path
from typing import Any

from floodingx_ext import _edits
from floodingx_ext._runs import versions
from floodingx_ext._utils import header
from floodingx_ext.data import KEY_BYTES, DataSource, Splits
from floodingx_ext.finetune._train.places import digest, find, place_of
from floodingx_ext.finetune._train.settings import Settings

Description = dict[str, Any]

_SETTINGS_OF_OLDER_RUNS = {"group_by_length": False, "edits": None, "edit_kind": "both"}


def describe(settings: Settings, splits: Splits) -> Description:
    places = {name: place_of(path) for name, path in splits.source.paths().items()}
    description = {
        **header("RunSettings", 1),
        "settings": settings.applicable(),
        "edit_set": _edits.VERSION if settings.edits else None,
        "source": splits.source.as_json(),
        "places": places,
        "data": splits.describe(),
        "versions": versions(),
        "trained_on": {"own": _packed(splits.own_keys), "inherited": _packed(splits.inherited)},
    }
    return _without_model_path(description)


def migrated(stored: Description) -> Description:
    """Fill in what earlier releases left out, but for ``trained_on``, which needs the data."""
    settings = _SETTINGS_OF_OLDER_RUNS | stored["settings"]
    description = {
        "edit_set": 1 if settings["edits"] else None,
        "places": {},
        **stored,
        "settings": settings,
        "source": {"split_version": 1} | stored["source"],
    }
    return description if "places" in stored else _without_model_path(description)


def _without_model_path(description: Description) -> Description:
    model = description["settings"]["model"]
    if not os.path.isdir(model):  # a name on the hub
        return description
    return description | {
        "settings": description["settings"] | {"model": _folder_label(model)},
        "places": description["places"] | {"model": place_of(Path(model))},
    }


def _folder_label(folder: str) -> str:
    """Many folders are called "model", so a hash of the path as given tells them apart."""
    name = Path(os.path.abspath(folder)).name
    return name if name == folder else f"{name}#{digest(folder)}"


def has_base_model(description: Description, model: str) -> bool:
    """Tell whether the run began with ``model``: spelt alike, or the same folder."""
    if description["settings"]["model"] in (model, _folder_label(model)):
        return True
    return os.path.isdir(model) and description["places"].get("model") == place_of(Path(model))


def base_model_of(description: Description) -> str | None:
    """Return what ``--model`` takes, or None for a folder that is not on this machine."""
    if "model" not in description["places"]:
        return str(description["settings"]["model"])
    folder = find(description["places"]["model"])
    return None if folder is None else str(folder)


def source_of(description: Description) -> DataSource:
    """A file that is no longer in its place keeps its bare name, for the working directory."""
    places = {name: place for name, place in description["places"].items() if name != "model"}
    found = {name: path for name, place in places.items() if (path := find(place))}
    return DataSource.from_json(description["source"] | found)


def stored_keys(description: Description, part: str) -> frozenset[bytes]:
    joined = base64.b64decode(description["trained_on"][part])
    return frozenset(joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES))


def _packed(keys: Set[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(keys))).decode()
