"""Checked rows of texts and labels."""

import dataclasses
import hashlib
import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext.data._columns import choose_columns
from floodingx_ext.data._files import read_table
from floodingx_ext.data._memory import table_of
from floodingx_ext.data._separated import check_no_row_swallowed
from floodingx_ext.data._table import ReadOptions, Table, shown

MAX_CLASSES = 1000
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{1,2})?")  # spreadsheets write 1 as 1.0
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labelled rows. ``texts[i]`` is a tuple of one text or two, and ``labels[i]`` its class."""

    source: str
    texts: list[tuple[str, ...]]
    labels: list[str]
    positions: Sequence[int]
    unit: str
    text_columns: list[str]
    label_column: str
    notes: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    def where(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.positions[row]}"

    def take(self, rows: Sequence[int]) -> "Examples":
        return dataclasses.replace(
            self,
            texts=[self.texts[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            positions=[self.positions[row] for row in rows],
        )

    def counts(self) -> dict[str, int]:
        counts = Counter(self.labels)
        return {label: counts[label] for label in sorted_labels(counts)}

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "rows": len(self),
            "text_columns": self.text_columns,
            "label_column": self.label_column,
            "labels": self.counts(),
            "notes": self.notes,
        }

    def summary(self, title: str, most_labels: int | None = 10) -> str:
        counts = [f"{label} ({count:,})" for label, count in self.counts().items()]
        if most_labels and len(counts) > most_labels:
            counts[most_labels:] = [f"and {len(counts) - most_labels} more"]
        lines = [
            f"{title}: {len(self):,} rows",
            f"text: column {' and '.join(map(shown, self.text_columns))}",
            f"label: column {shown(self.label_column)}: {', '.join(counts)}",
            *self.notes,
        ]
        return "\n  ".join(lines)

    def batches_by_length(self, rows: Iterable[int], size: int) -> list[list[int]]:
        """Group rows of like length, which need less padding."""
        ordered = sorted(rows, key=lambda row: sum(map(len, self.texts[row])))
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in zip(self.texts, self.labels, strict=True):
            digest.update(json.dumps(row).encode())
        return digest.hexdigest()


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """Whole numbers first and by value, so that label 10 follows label 9."""
    return sorted(
        labels,
        key=lambda name: (
            int(name) if _WHOLE_NUMBER.fullmatch(name) else math.inf,
            name.casefold(),
        ),
    )


def read_examples(path: Any, options: ReadOptions = ReadOptions()) -> Examples:  # noqa: B008
    """Read labelled texts as the commands do, from a path, a DataFrame or a ``Dataset``."""
    if isinstance(path, Examples):
        return path
    is_file = isinstance(path, (str, os.PathLike))
    return examples_of(read_table(Path(path), options) if is_file else table_of(path), options)


def examples_of(table: Table, options: ReadOptions) -> Examples:
    text_columns, label_column = choose_columns(table, options)
    if options.quoting is None:
        check_no_row_swallowed(table, label_column)
    rows = range(len(table.rows))
    texts = [tuple(_text(table, row, column) for column in text_columns) for row in rows]
    labels, notes = _one_spelling([_label(table, row, label_column) for row in rows])
    name = table.columns[label_column]
    if (classes := len(set(labels))) > MAX_CLASSES or (classes == len(labels) > 20):
        raise ValueError(
            f"{table.source} has {classes:,} different labels in the {len(labels):,} rows of "
            f"column {shown(name)}. Labels must repeat, in at most {MAX_CLASSES:,} classes; "
            "see --label."
        )
    if unused := [
        column
        for index, column in enumerate(table.columns)
        if column and index not in (*text_columns, label_column)
    ]:
        notes.append(f"Columns not used: {', '.join(map(shown, unused[:20]))}.")
    return Examples(
        table.source,
        texts,
        labels,
        table.positions,
        table.unit,
        [table.columns[column] for column in text_columns],
        name,
        table.notes + notes,
    )


def check_several_classes(examples: Examples) -> None:
    if len(set(examples.labels)) < 2:
        raise ValueError(
            f"{examples.source} has a single class: column {shown(examples.label_column)} is "
            f"{shown(examples.labels[0])} from {examples.unit} {examples.positions[0]} to "
            f"{examples.positions[-1]}. A classifier needs two."
        )


def _refusal(table: Table, row: int, column: int, cause: str) -> ValueError:
    return ValueError(f"{table.where(row)}: column {shown(table.columns[column])} {cause}.")


def _text(table: Table, row: int, column: int) -> str:
    value = table.rows[row][column]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        value = str(value)  # a review may be "1984"
    if not isinstance(value, str):
        cause = "has no text" if value is None else f"holds {shown(value)}, which is not a text"
        raise _refusal(table, row, column, cause)
    if not (text := value.strip()):
        raise _refusal(table, row, column, "has an empty text")
    if not text.isascii() and _SURROGATE.search(text):
        raise _refusal(table, row, column, "holds half of a Unicode surrogate pair")
    return text


def _label(table: Table, row: int, column: int) -> str:
    value = table.rows[row][column]
    if value is None or value != value or value == "":
        raise _refusal(table, row, column, "has no label")
    if not isinstance(value, (str, int, float)):
        raise _refusal(table, row, column, f"holds {shown(value)}, but a row has one label")
    if not (label := " ".join(str(value).split())):
        raise _refusal(table, row, column, "has no label")
    if whole := _WHOLE_NUMBER.fullmatch(label):
        return str(int(whole[1]))
    if isinstance(value, float) or re.fullmatch(r"[+-]?\d*[.,]\d+", label):
        cause = f"holds {shown(value)}, but a label is a name or a whole number"
        raise _refusal(table, row, column, cause)
    if _CONTROL.search(label):
        raise _refusal(table, row, column, f"holds {shown(value)}, with an invisible character")
    return label


def label_key(label: str) -> str:
    """Return what spellings of one label share: "Positive." is "positive", but "C++" not "c"."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    return plain.strip("\ufeff\u200b").removesuffix(".") or plain


def _one_spelling(labels: list[str]) -> tuple[list[str], list[str]]:
    """Give each label its commonest spelling, and return notes that say so."""
    commonest: dict[str, str] = {}
    spelling = {
        label: commonest.setdefault(label_key(label), label)
        for label, _ in Counter(labels).most_common()
    }
    notes = [
        f"Read the label {shown(label)} as {shown(usual)}."
        for label, usual in spelling.items()
        if label != usual
    ]
    return [spelling[label] for label in labels], notes[:20]
