"""Checked rows of texts and labels."""

import dataclasses
import hashlib
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext.data._table import shown

WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{1,2})?")  # spreadsheets write 1 as 1.0
_LONGEST_SHOWN_LABEL = 100


@dataclasses.dataclass(frozen=True)
class Examples:
    """Labelled rows. ``texts[i]`` is a tuple of one text or two, and ``labels[i]`` its class."""

    source: str
    texts: list[tuple[str, ...]]
    labels: list[str]
    positions: Sequence[int]  # each row's place in the source, which no other row shares
    unit: str
    text_columns: list[str]
    label_column: str
    notes: list[str]
    numbers: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of named classes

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
        order = sorted(counts, key=lambda label: _sort_key(self.as_stored(label)))
        return {label: counts[label] for label in order}

    def as_stored(self, label: str) -> str:
        """Return a class's number where the source stores that and names it apart."""
        return self.numbers.get(label, label)

    def spellings(self, label: str) -> list[str]:
        """Return the keys under which another file or a model may know a class, the best first."""
        return list(dict.fromkeys([label_key(label), label_key(self.as_stored(label))]))

    def _short_counts(self) -> dict[str, int]:
        return {
            label if len(label) <= _LONGEST_SHOWN_LABEL else f"{label[:50]}... (class {n})": count
            for n, (label, count) in enumerate(self.counts().items(), 1)
        }

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "rows": len(self),
            "text_columns": self.text_columns,
            "label_column": self.label_column,
            "labels": self._short_counts(),
            "notes": self.notes,
        }

    def summary(self, title: str, most_labels: int | None = 10) -> str:
        counts = [f"{label} ({count:,})" for label, count in self._short_counts().items()]
        if most_labels and len(counts) > most_labels:
            counts[most_labels:] = [f"and {len(counts) - most_labels} more"]
        lines = [
            f"{title}: {len(self):,} rows",
            f"text: column {' and '.join(map(shown, self.text_columns))}",
            f"label: column {shown(self.label_column)}: {', '.join(counts)}",
            *self.notes,
        ]
        return "\n  ".join(lines)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in zip(self.texts, map(self.as_stored, self.labels), strict=True):
            digest.update(json.dumps(row).encode())
        return digest.hexdigest()


def _sort_key(label: str) -> tuple[float, str]:
    """Whole numbers first and by value, so that label 10 follows label 9."""
    return int(label) if WHOLE_NUMBER.fullmatch(label) else math.inf, label.casefold()


def check_several_classes(examples: Examples) -> None:
    if len(set(examples.labels)) < 2:
        raise ValueError(
            f"{examples.source} has a single class: column {shown(examples.label_column)} is "
            f"{shown(examples.labels[0])} from {examples.unit} {examples.positions[0]} to "
            f"{examples.positions[-1]}. A classifier needs two."
        )


def label_key(label: str) -> str:
    """Return what spellings of one label share: "Positive." is "positive", but "C++" not "c"."""
    plain = unicodedata.normalize("NFKC", label).casefold()
    return plain.strip("\ufeff\u200b").removesuffix(".") or plain
