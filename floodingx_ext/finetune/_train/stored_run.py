"""Reads what a run has written, and finds its rows again."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from floodingx_ext._runs import RESULT, SETTINGS, OutputFolder
from floodingx_ext.data import IN_MEMORY, DataSource, Examples, Splits, load_splits, text_key
from floodingx_ext.finetune._train.description import (
    Description,
    base_model_of,
    has_base_model,
    migrated,
    source_of,
    stored_keys,
)

LOG = "log.jsonl"
FIRST_RUN = "search"  # the folder, inside a run's own, of the first of two runs
_CHOSEN = ("validation loss", "an earlier release")  # such levels may rest on validation rows


class StoredRun(OutputFolder):
    @property
    def private_file(self) -> Path:
        path = self.path.resolve()
        is_inside = path.name == FIRST_RUN and (path.parent / SETTINGS).exists()
        return Path(f"{path.parent if is_inside else path}.private.json")

    def description(self) -> Description:
        stored = self.read_json(SETTINGS, "RunSettings", ["settings", "data", "source"])
        has_private = self.private_file.is_file()
        private = self.read_json(self.private_file, "RunPrivate", ["rows"]) if has_private else {}
        return migrated(stored, private)

    def result(self) -> dict[str, Any]:
        return self.read_json(RESULT, "RunResult", ["files"])

    def events(self) -> list[dict[str, Any]]:
        return self.read_json_lines(LOG)

    def is_run(self) -> bool:
        # With a log alone it is a damaged run, which reading will name.
        return self.readable_description() is not None or (self.path / LOG).is_file()

    def is_finished(self) -> bool:
        return (self.path / RESULT).is_file()

    def readable_description(self) -> Description | None:
        try:
            return self.description()
        except (OSError, ValueError):
            return None

    def validation_rows(self) -> Examples:
        """Read again the rows that the run held out."""
        run = self.path
        if not run.exists():
            raise ValueError(
                f"There is no folder {run}. For a model on the hub, pass --file or --dataset."
            )
        if not self.is_run():
            raise ValueError(
                f"{run} is not a folder from floodingx train, so pass --file or --dataset."
            )
        stored = self.description()
        advice = "Pass --file with rows that the model was not trained on."
        if stored["data"]["validation"]["source"] in IN_MEMORY:
            raise ValueError(
                f"{run} was validated on rows in memory, which it does not store. {advice}"
            )
        inherited = stored_keys(stored, "inherited") if "trained_on" in stored else frozenset()
        try:
            examples = load_splits(source_of(stored), inherited).validation
        except ValueError as error:
            raise ValueError(
                f"The validation rows of {run} cannot be read: {error} {advice}"
            ) from None
        if examples.fingerprint() != stored["data"]["validation"]["sha256"]:
            raise ValueError(f"{examples.source} has changed since {run} was trained. {advice}")
        return examples

    def trained_keys(self) -> frozenset[bytes]:
        """Return the ``text_key`` of each row that is known to have shaped the model.

        Those are the rows that it or its base model was trained on, or chose a flood level on.
        Of a folder that holds no run, nothing is known.
        """
        keys, visited, run = set[bytes](), set[Path](), self
        while run.path.resolve() not in visited and (stored := run.readable_description()):
            with contextlib.suppress(OSError, ValueError):
                result = run.result()
                if result.get("flood_level") and result.get("search", {}).get("source") in _CHOSEN:
                    keys.update(map(text_key, run.validation_rows().texts))
            if "trained_on" in stored:
                return stored_keys(stored, "own").union(stored_keys(stored, "inherited"), keys)
            visited.add(run.path.resolve())
            keys.update(map(text_key, run._texts_read_again(stored)))
            if (base := base_model_of(stored)) is None:
                break
            run = StoredRun(Path(base))
        return frozenset(keys)

    def _texts_read_again(self, stored: Description) -> Sequence[tuple[str, ...]]:
        """For a run without its keys."""
        source = source_of(stored)
        if source.validation_file or stored["data"]["validation"]["source"] in IN_MEMORY:
            # Nothing was held out, and the training rows can be read without the others.
            source = dataclasses.replace(
                source, validation_file=source.file, validation_share=None, validation_rows=None
            )
        with contextlib.suppress(OSError, ValueError):
            train = load_splits(source).train
            if train.fingerprint() == stored["data"]["train"]["sha256"]:
                return train.texts
        return []


class SplitRules(NamedTuple):
    """What decides a split, besides the data and the flags."""

    version: int
    inherited: frozenset[bytes]

    def load(self, source: DataSource) -> Splits:
        return load_splits(dataclasses.replace(source, split_version=self.version), self.inherited)


def split_rules(model: str, folders: Sequence[Path], is_new: bool) -> SplitRules:
    """Runs go on with the split that they were begun with, but a new run never takes an old one."""
    begun = [own for folder in folders if (own := StoredRun(folder).readable_description())]
    is_new = is_new or len(begun) < len(folders)
    version = DataSource.split_version if is_new else begun[0]["source"]["split_version"]
    if begun and "trained_on" in begun[0] and has_base_model(begun[0], model):
        return SplitRules(version, stored_keys(begun[0], "inherited"))  # the base may be gone
    return SplitRules(version, StoredRun(Path(model)).trained_keys())


def _settings_in(folder: Path) -> dict[str, Any]:
    return dict((StoredRun(folder).readable_description() or {}).get("settings", {}))


def stored_rule(folder: Path) -> dict[str, Any]:
    """Return, as a default, the rule that the search in ``folder`` was begun with."""
    return {name: value for name, value in _settings_in(folder).items() if name == "rule"}


def takes_readings(folder: Path) -> bool | None:
    """Return None if no run has begun there."""
    return "probe_batches" in settings if (settings := _settings_in(folder)) else None
