"""A run's settings.json, which may be shared, and the private file that lies beside its folder."""

import base64
import hashlib
import os
from collections.abc import Set
from pathlib import Path
from typing import Any

from floodingx_ext import _edits
from floodingx_ext._runs import versions
from floodingx_ext._utils import header
from floodingx_ext.data import KEY_BYTES, DataSource, Splits
from floodingx_ext.finetune._train.settings import Settings

Description = dict[str, Any]

_SETTINGS_OF_OLDER_RUNS = {"group_by_length": False, "edits": None, "edit_kind": "both"}


def describe(settings: Settings, splits: Splits) -> Description:
    """This holds no path, and nothing by which a text could be found or confirmed."""
    return {
        **header("RunSettings", 1),
        "settings": settings.applicable() | {"model": _model_label(settings.model)},
        "edit_set": _edits.VERSION if settings.edits else None,
        "source": splits.source.as_json(),
        "data": splits.describe(),
        "versions": versions(),
    }


def private_part(settings: Settings, splits: Splits) -> Description:
    paths = splits.source.paths()
    if os.path.isdir(settings.model):
        paths["model"] = Path(settings.model)
    return {
        **header("RunPrivate", 1),
        "rows": splits.train.fingerprint(),
        "paths": {name: str(path.resolve()) for name, path in paths.items()},
        "trained_on": {"own": _packed(splits.own_keys), "inherited": _packed(splits.inherited)},
    }


def migrated(stored: Description, private: Description) -> Description:
    """Fill in what earlier releases left out, but for ``trained_on``, which needs the data."""
    settings = _SETTINGS_OF_OLDER_RUNS | stored["settings"]
    is_own = private.get("rows") == stored["data"]["train"]["sha256"]
    return {
        "edit_set": 1 if settings["edits"] else None,
        "paths": {"model": settings["model"]} if os.path.isdir(settings["model"]) else {},
        **(private if is_own else {}),
        **stored,
        "settings": settings | {"model": _model_label(settings["model"])},
        "source": {"split_version": 1} | stored["source"],
    }


def _model_label(model: str) -> str:
    """Many folders are called "model", so a hash of the path as given tells them apart."""
    name = Path(os.path.abspath(model)).name
    if name == model or not os.path.isdir(model):
        return model
    return f"{name}#{hashlib.blake2b(os.fsencode(model.casefold()), digest_size=6).hexdigest()}"


def has_base_model(description: Description, model: str) -> bool:
    """Tell whether the run began with ``model``: spelt alike, or the same folder."""
    is_alike = description["settings"]["model"] in (model, _model_label(model))
    return is_alike or description["paths"].get("model") == str(Path(model).resolve())


def base_model_of(description: Description) -> str | None:
    """Return what ``--model`` takes, or None for a folder that is not in its place."""
    label, folder = description["settings"]["model"], description["paths"].get("model", "")
    if os.path.isdir(folder):
        return str(folder)
    return None if folder or "#" in label else str(label)


def source_of(description: Description) -> DataSource:
    """A file that is not in its place keeps its bare name, for the working directory."""
    paths = description["paths"].items()
    found = {name: path for name, path in paths if name != "model" and os.path.exists(path)}
    return DataSource.from_json(description["source"] | found)


def stored_keys(description: Description, part: str) -> frozenset[bytes]:
    joined = base64.b64decode(description["trained_on"][part])
    return frozenset(joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES))


def _packed(keys: Set[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(keys))).decode()
