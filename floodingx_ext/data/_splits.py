"""The training and validation rows of a run."""

import dataclasses
import functools
import os
import random
from collections import defaultdict
from collections.abc import Set
from pathlib import Path
from typing import Any, TypedDict

from floodingx_ext._options import FILE, FOLDER, SHARE, Parsed, one_of, option, whole
from floodingx_ext.data import _named as named
from floodingx_ext.data._examples import Examples, check_several_classes, label_key
from floodingx_ext.data._reading import read_examples
from floodingx_ext.data._repeats import containers_of, new_rows, one_row_per_text, text_key
from floodingx_ext.data._table import ReadKeywords, ReadOptions, shown

_HELD_OUT = 0.1


class DataKeywords(ReadKeywords, total=False):
    dataset: str | None
    data_dir: str | os.PathLike[str] | None


class SampleKeywords(TypedDict, total=False):
    rows: int | None
    validation_rows: int | None


class SplitKeywords(DataKeywords, SampleKeywords, total=False):
    validation_share: float | None
    split_seed: int | None


@dataclasses.dataclass(frozen=True)
class DataSource:
    dataset: str | None = option(
        one_of(named.DATASETS),
        help="One of the paper's data sets, read from the hub, --data-dir or --file.",
    )
    data_dir: Path | None = option(
        FOLDER, help="Read the paper's data sets from this folder instead of the Hugging Face hub."
    )
    file: Path | Examples | None = option(
        FILE,
        help="Labelled texts (CSV, TSV, Excel, JSON, Parquet, fastText, or a folder per class).",
    )
    validation_file: Path | Examples | None = option(
        FILE, help="A file of rows to validate on (default: hold out some training rows)."
    )
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    validation_share: float | None = option(
        SHARE,
        help="Share of the rows to hold out if there is no validation file (default: "
        f"{_HELD_OUT}).",
    )
    rows: int | None = option(whole(2), help="Train on a stratified sample of N rows.")
    validation_rows: int | None = option(
        whole(1), help="Validate on a stratified sample of N rows."
    )
    split_seed: int = option(whole(0), 0, help="Random seed for holding out and sampling rows.")
    validates_on_test: bool = False  # a named data set without development rows keeps all its rows
    split_version: int = 3  # 1 took no notice of equal texts, and 2 none of phrases

    @classmethod
    def of(cls, data: Any, validation: Any, parsed: Parsed) -> "DataSource":
        options = parsed.make(ReadOptions)

        def path_or_rows(source: Any) -> Path | Examples | None:
            if isinstance(source, (str, os.PathLike)):
                return Path(source)
            return None if source is None else read_examples(source, options)

        file, validation_file = map(path_or_rows, (data, validation))
        return parsed.make(cls, file=file, validation_file=validation_file, options=options)

    @property
    def name(self) -> str:
        """A name for folders."""
        return self.dataset or (self.file.stem if isinstance(self.file, Path) else "data")

    def paths(self) -> dict[str, Path]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Path)}

    def as_json(self) -> dict[str, Any]:
        """Files and folders are given by their bare names."""
        fields = {k: None if isinstance(v, Examples) else v for k, v in vars(self).items()}
        fields["options"] = dataclasses.asdict(self.options)
        return fields | {name: path.resolve().name for name, path in self.paths().items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataSource":
        paths = {k: Path(stored[k]) for k in ("data_dir", "file", "validation_file") if stored[k]}
        options = ReadOptions(**stored["options"] | {"text": tuple(stored["options"]["text"])})
        return cls(**{**stored, **paths, "options": options})


DATA_SECTIONS = {
    "data": DataSource,
    "reading a file (default: worked out from the file)": ReadOptions,
}


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    classes: list[str]
    source: DataSource = dataclasses.field(default_factory=DataSource)
    inherited: Set[bytes] = frozenset()  # the keys of the rows that the base model was trained on

    @functools.cached_property
    def own_keys(self) -> frozenset[bytes]:
        return frozenset(map(text_key, self.train.texts))

    def fit_to_judge(self, examples: Examples) -> Examples:
        """Return the rows that are new to a model of these splits, each once."""
        if self.source.split_version == 1:
            return examples
        rows = new_rows(examples, self.own_keys | self.inherited)
        if not rows:
            by_base = ", or was when --model was made" if self.inherited else ""
            raise ValueError(
                f"Every row of {examples.source} that should judge the model is also trained on"
                f"{by_base}. Pass --validation-file with other rows."
            )
        return rows

    def validated_on(self, count: int | None) -> "Splits":
        """Return these splits with a sample of the validation rows."""
        rows = sample(self.validation, count, self.source.split_seed, "--validation-rows")
        source = dataclasses.replace(self.source, validation_rows=count)
        return dataclasses.replace(self, validation=rows, source=source)

    def describe(self) -> dict[str, Any]:
        return {"train": _described(self.train), "validation": _described(self.validation)}


def _described(examples: Examples) -> dict[str, Any]:
    bare_name = Path(examples.source).name
    return examples.describe() | {"source": bare_name, "sha256": examples.fingerprint()}


def load_splits(source: DataSource, inherited: Set[bytes] = frozenset()) -> Splits:
    train = _read_split(source, source.file, "train")
    if train is None:
        raise ValueError("There is no data. Pass --file with your own, or --dataset.")
    check_several_classes(train)
    classes = list(named.DATASETS[source.dataset].classes if source.dataset else train.counts())
    validation = _read_split(source, source.validation_file, "validation")
    if validation is None and source.validates_on_test and source.dataset:
        validation = evaluation_rows(source)
    if validation is None:
        split = [_hold_out_rows, hold_out, _hold_out_whole_texts][source.split_version - 1]
        train, validation = split(train, source.validation_share or _HELD_OUT, source.split_seed)
        if not validation:
            raise ValueError(
                f"{train.source} has one row per class, not counting repeats, so none can be held "
                "out for validation. Add other texts, or pass --validation-file."
            )
    elif source.validation_share:
        raise ValueError(
            f"--validation-share has no effect: {validation.source} is for validation."
        )
    else:
        validation = _matched(validation, train)
    train = sample(train, source.rows, source.split_seed, "--rows")
    splits = Splits(train, validation, classes, source, inherited)
    splits = dataclasses.replace(splits, validation=splits.fit_to_judge(validation))
    return splits.validated_on(source.validation_rows)


def evaluation_rows(source: DataSource) -> Examples:
    """Return a file's rows, or those that a named data set is scored on."""
    # GLUE's test labels are not public.
    is_glue = source.dataset is not None and named.DATASETS[source.dataset].has_validation
    split: named.Split = "validation" if is_glue else "test"
    found = _read_split(source, source.file, split)
    if found is None:
        raise ValueError(f"{source.data_dir} has no {split} file of {source.dataset}. Pass --file.")
    return found


def _read_split(
    source: DataSource, file: Path | Examples | None, split: named.Split
) -> Examples | None:
    if source.data_dir and not source.dataset:
        raise ValueError("--data-dir needs --dataset. For a file of your own, pass --file.")
    if file is not None:
        examples = read_examples(file, source.options)
        return named.conform(examples, source.dataset) if source.dataset else examples
    if source.dataset is None:
        return None
    if source.data_dir is not None:
        return named.from_folder(source.dataset, source.data_dir, split, source.options)
    return None if source.file else named.from_hub(source.dataset, split, source.options)


def _matched(validation: Examples, train: Examples) -> Examples:
    if len(validation.texts[0]) != len(train.texts[0]):
        raise ValueError(
            f"{validation.source} has the text columns {validation.text_columns}, but "
            f"{train.source} has {train.text_columns}. Name them with --text."
        )
    classes = list(train.counts())
    known = {train.as_stored(label): label for label in classes}
    known |= {label_key(label): label for label in classes}
    # Where both name their classes, equal numbers do not make equal classes.
    keys = 1 if train.numbers and validation.numbers else 2
    matches = {
        label: next((known[key] for key in validation.spellings(label)[:keys] if key in known), "")
        for label in validation.counts()
    }
    for row, label in enumerate(validation.labels):
        if not matches[label]:
            raise ValueError(
                f"{validation.where(row)} has the label {shown(label)}, which training never sees: "
                f"{train.source} has {', '.join(map(shown, classes[:20]))}."
            )
    labels = [matches[label] for label in validation.labels]
    return dataclasses.replace(validation, labels=labels, numbers=train.numbers)


def _shuffled_by_class(examples: Examples, seed: int) -> list[list[int]]:
    rows = list(range(len(examples)))
    random.Random(seed).shuffle(rows)
    by_class = defaultdict(list)
    for row in rows:
        by_class[examples.labels[row]].append(row)
    return list(by_class.values())


def _hold_out_whole_texts(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """A phrase of another row is never held out, and is dropped unless a kept row contains it."""
    containers = containers_of(examples)
    wholes = examples.take([row for row, own in enumerate(containers) if not own])
    kept, held = hold_out(wholes, share, seed)
    kept_positions = set(kept.positions)
    rows = [
        row
        for row, own in enumerate(containers)
        if any(examples.positions[whole] in kept_positions for whole in own or [row])
    ]
    if dropped := len(examples) - len(wholes) - len(rows) + len(kept):
        notes = [*held.notes, f"Left out {dropped:,} row(s) that are phrases of these."]
        held = dataclasses.replace(held, notes=notes)
    return examples.take(rows), held


def hold_out(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """Split each class's different texts by ``share``.

    A held-out text stands once, and no row of it is kept. A kept text keeps all of its rows.
    """
    distinct = examples.take(sorted(one_row_per_text(examples).values()))
    _, held = _hold_out_rows(distinct, share, seed)
    keys, labels = list(map(text_key, examples.texts)), examples.labels
    # A class that is outvoted on each of its texts could otherwise vanish from training.
    outvoted = set(labels) - set(distinct.labels)
    needed = {key for key, label in zip(keys, labels, strict=True) if label in outvoted}
    held = held.take([row for row, texts in enumerate(held.texts) if text_key(texts) not in needed])
    held_keys = set(map(text_key, held.texts))
    kept = examples.take([row for row, key in enumerate(keys) if key not in held_keys])
    if repeats := len(examples) - len(kept) - len(held):
        held = dataclasses.replace(held, notes=[f"Left out {repeats:,} repeat(s) of these rows."])
    return kept, held


def _hold_out_rows(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples]:
    """Split each class by ``share``. A class of two rows or more is on both sides."""
    kept, held = [], []
    for rows in _shuffled_by_class(examples, seed):
        count = min(max(round(share * len(rows)), 1), len(rows) - 1)
        held += rows[:count]
        kept += rows[count:]
    return examples.take(sorted(kept)), dataclasses.replace(examples.take(sorted(held)), notes=[])


def sample(examples: Examples, count: int | None, seed: int, flag: str) -> Examples:
    """Draw ``count`` rows in the classes' proportions, and at least one of each."""
    if count is None or count >= len(examples):
        return examples
    classes = _shuffled_by_class(examples, seed)
    if count < len(classes):
        raise ValueError(f"{flag} is {count}, but {examples.source} has {len(classes)} classes.")
    ranked = sorted((rank / len(rows), row) for rows in classes for rank, row in enumerate(rows))
    return examples.take(sorted(row for _, row in ranked[:count]))
