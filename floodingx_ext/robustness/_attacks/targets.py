"""The rows to attack, and which text of a pair."""

import dataclasses
import functools
import itertools
import os
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from floodingx_ext._edits import typos
from floodingx_ext.data import (
    DATASETS,
    DataSource,
    Examples,
    column_key,
    evaluation_rows,
    one_row_per_text,
    shown,
    text_key,
)
from floodingx_ext.finetune._train import StoredRun, TrainResult
from floodingx_ext.robustness._attacks.folder import CHOOSING, RECORDS, AttackFolder
from floodingx_ext.robustness._attacks.kinds import EXACT, AttackSettings
from floodingx_ext.robustness._options import AttackPlan

BOTH = "both"


class Sample(NamedTuple):
    rows: list[int]  # the overall figures rest on these alone, and so estimate the whole file's
    extra: list[int]  # further rows of the classes that have few among them
    notes: list[str]
    spare: int  # how many rows a larger sample could still draw from


def class_quota(examples: int, classes: int) -> int:
    """Return how many rows a class needs: a quarter of the sample, or with many down to a tenth."""
    return min(examples // 4, max(5 * examples // classes, examples // 10))


@dataclasses.dataclass(frozen=True)
class Targets:
    examples: Examples
    column: int | None  # None for both texts of a pair
    label_map: Mapping[str, str]
    usual_order: Sequence[str]  # of a named data set's classes, for a model that has no names
    trained_on: Set[Hashable] = frozenset()  # the keys of texts that a model has already seen
    judges_classes: bool = False
    set_aside: Set[Hashable] = frozenset()  # the keys of texts that serve another purpose
    needs_edits: bool = False  # any model would withstand the exact attacks on a row without

    @functools.cached_property
    def _distinct_rows(self) -> dict[bytes, int]:
        return one_row_per_text(self.examples)

    @functools.cached_property
    def usable_rows(self) -> set[int]:
        """One row for each text that is new to the models."""
        rows = {
            row
            for key, row in self._distinct_rows.items()
            if key not in self.trained_on and key not in self.set_aside
        }
        if not rows:
            raise ValueError(
                f"Every text of {self.examples.source} was trained on, so none can judge the "
                "model. Pass --file with rows that it has not seen."
            )
        return rows

    @property
    def notes(self) -> list[str]:
        counts = {
            "repeat another row's text": len(self.examples) - len(self._distinct_rows),
            "hold a text that a model was trained or chosen on": sum(
                key in self.trained_on for key in self._distinct_rows
            ),
            "serve to choose the flood level": len(self.set_aside),
        }
        return [f"{n:,} row(s) {cause}, and are left out." for cause, n in counts.items() if n]

    def split_for_choice(self) -> tuple["Targets", "Targets"]:
        """Return a third of the rows, to choose a model on, and the others, to judge it."""
        keys = sorted(key for key, row in self._distinct_rows.items() if row in self.usable_rows)
        if len(keys) < 2:
            raise ValueError(
                f"A sweep needs rows to choose a level on and others to judge it, but "
                f"{self.examples.source} has one new text. Raise --validation-share."
            )
        choosing = set(keys[::3])  # hashes, and so in a random order that every run shares
        return (
            dataclasses.replace(self, set_aside=set(keys) - choosing, judges_classes=False),
            dataclasses.replace(self, set_aside=choosing),
        )

    @property
    def column_name(self) -> str:
        is_joined = len(self.examples.text_columns) > len(self.examples.texts[0])
        columns = self.examples.text_columns
        return " + ".join(columns) if is_joined or self.column is None else columns[self.column]

    def order(self, seed: int, shuffle: bool) -> list[int]:
        """Return the usable rows in the order of attack. A larger count extends the sample."""
        order = list(range(len(self.examples)))
        if shuffle:
            random.Random(seed).shuffle(order)
        return [row for row in order if row in self.usable_rows]

    def sample(self, attacks: Sequence[AttackSettings], count: int) -> Sample:
        """Extra rows are for the exact attacks alone, since the searches are slow."""
        order, labels = self.order(attacks[0].seed, attacks[0].shuffle), self.examples.labels
        editable = (place for place, row in enumerate(order) if self._is_editable(row))
        places = list(itertools.islice(editable, count))
        drawn = places[-1] + 1 if len(places) == count else len(order)
        note = f"{drawn - len(places):,} of {drawn:,} rows have no word to edit, and are left out."
        notes = [note] if drawn > len(places) else []
        sample = Sample([order[place] for place in places], [], notes, len(order) - drawn)
        if self.judges_classes and any(settings.attack in EXACT for settings in attacks):
            sizes = Counter(labels[row] for row in sample.rows)
            quota = class_quota(count, len(set(labels)))
            for row in order[drawn:]:
                if sizes[labels[row]] < quota and self._is_editable(row):
                    sizes[labels[row]] += 1
                    sample.extra.append(row)
        return sample

    def for_attacks(self, attacks: Iterable[AttackSettings]) -> "Targets":
        return dataclasses.replace(self, needs_edits=any(a.attack == "one-typo" for a in attacks))

    def _is_editable(self, row: int) -> bool:
        texts = self.examples.texts[row]
        attacked = texts if self.column is None else [texts[self.column]]
        return not self.needs_edits or any(map(typos, attacked))

    def are_of_their_rows(self, records: Iterable[Mapping[str, Any]]) -> bool:
        columns = (texts[self.column or 0] for texts in self.examples.texts)
        texts = dict(zip(self.examples.positions, columns, strict=True))
        return all(
            texts.get(r["row"], "").startswith(r["original"].split("\n")[0]) for r in records
        )

    def labels_of(self, sample: Sample) -> list[str]:
        return self.examples.take(sample.rows + sample.extra).labels

    def edited_texts(self, row: int, record: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the whole row as an attack's record left it."""
        if self.column is None:
            return tuple(record["adversarial_texts"])
        texts = self.examples.texts[row]
        return (*texts[: self.column], record["adversarial"], *texts[self.column + 1 :])


def make_targets(
    examples: Examples,
    dataset: str | None = None,
    column: str | None = None,
    label_map: Mapping[str, str] | None = None,
) -> Targets:
    """The default column is the last: the hypothesis, or the answer to a question."""
    columns = examples.text_columns[: len(examples.texts[0])]
    choices: dict[str, int | None] = {str(index + 1): index for index in range(len(columns))}
    choices[BOTH] = None if len(columns) == 2 else 0
    choices |= {
        column_key(name): index for index, name in enumerate(columns) if not name.isdecimal()
    }
    if column is not None and column_key(column) not in choices:
        raise ValueError(
            f"--column is {shown(column)}, but the texts are in "
            f"{' and '.join(map(shown, columns))}."
        )
    index = len(columns) - 1 if column is None else choices[column_key(column)]
    return Targets(examples, index, label_map or {}, DATASETS[dataset].classes if dataset else ())


def known_training_texts(models: Iterable[Any]) -> set[Hashable]:
    """Only a folder from ``train`` tells what it saw, also once its model has been loaded."""
    keys: set[Hashable] = set()
    for model in models:
        loaded_from = getattr(getattr(model, "model", None), "name_or_path", None)  # a pipeline's
        for folder in (model, getattr(model, "name_or_path", loaded_from)):
            if isinstance(folder, (str, os.PathLike)) and os.fspath(folder):
                keys |= StoredRun(Path(folder)).trained_keys() | _chosen_on(Path(folder))
    return keys


def _chosen_on(model: Path) -> set[bytes]:
    """Return the keys of the rows on which a sweep chose among its levels."""
    keys: set[bytes] = set()
    for file in (model.resolve().parent / CHOOSING).glob(f"*/{RECORDS}"):
        for record in AttackFolder(file.parent).records():
            text, other = record["original"], record["other_text"]
            rows = [(text, other), (other, text)] if other else [(text,), tuple(text.split("\n"))]
            keys.update(map(text_key, rows))
    return keys


def targets_for(models: Sequence[Any], source: DataSource, plan: AttackPlan) -> Targets:
    """Return the rows of a file or of a named data set, or else those that training held out."""
    model = models[0]
    if source.file is not None or source.dataset or source.data_dir:
        examples = evaluation_rows(source)
    elif isinstance(model, TrainResult):
        examples = model.validation
    elif isinstance(model, (str, Path)):
        examples = StoredRun(Path(model)).validation_rows()
    else:
        raise ValueError("A model in memory needs data to be attacked on. Pass data or dataset.")
    targets = make_targets(examples, source.dataset, plan.column, dict(plan.label_map))
    return dataclasses.replace(
        targets, trained_on=known_training_texts(models), judges_classes=True
    )
