"""Reads the labels of a block, which are one for each row or one for each token."""

import itertools
from typing import Any

from floodingx_ext._accordance import Label, Labels, read_labels


def labels_and_shape(labels: Labels) -> tuple[list[Label], tuple[int, ...]]:
    """Return the labels in one flat list. A column of them counts as one for each row."""
    given: Any = labels.tolist() if hasattr(labels, "tolist") else labels
    is_listed = isinstance(given, (list, tuple)) and len(given) > 0
    if is_listed and isinstance(given[0], (list, tuple)) and len(given[0]) > 1:
        return _of_tokens(given)
    if not (values := read_labels(given, "labels")):
        raise ValueError("labels is empty: the batch has no row.")
    return values, (len(values),)


def _of_tokens(rows: Any) -> tuple[list[Label], tuple[int, int]]:
    for number, row in enumerate(rows):
        if (count := len(read_labels(row, f"labels[{number}]"))) != len(rows[0]):
            raise ValueError(
                f"labels[{number}] has {count} values, but labels[0] has {len(rows[0])}. Give each "
                "token a label, and the padding -100."
            )
    return read_labels([*itertools.chain(*rows)], "labels"), (len(rows), len(rows[0]))
