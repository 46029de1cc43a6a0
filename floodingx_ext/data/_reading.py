"""From a table to examples: checks each cell, and sets aside the rows that are no examples."""

import math
import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from floodingx_ext.data._columns import choose_columns
from floodingx_ext.data._examples import WHOLE_NUMBER, Examples, label_key
from floodingx_ext.data._files import read_table
from floodingx_ext.data._memory import table_of
from floodingx_ext.data._separated import check_no_row_swallowed
from floodingx_ext.data._table import ReadOptions, Table, shown

MAX_CLASSES = 1000
_UNLABELLED = ("unlabelled", "unlabeled", "unsup", "-100")
_PLACEHOLDERS = ("--", "?", "-1", "n/a", "#n/a", "na", "<na>", "nan", "null", "none", "unknown")
_SEVERAL_LABELS = re.compile(r"\d+(?:(?: ?[,;|] ?| )\d+)+|\[[^][,]+,[^][]+\]|\[(?:\d+ )+\d+\]")
_RARE_ROWS, _AMONG_ROWS = 2, 100
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_examples(path: Any, options: ReadOptions = ReadOptions()) -> Examples:  # noqa: B008
    """Read labelled texts as the commands do, from a path, a DataFrame or a ``Dataset``."""
    if isinstance(path, Examples):
        return path
    is_file = isinstance(path, (str, os.PathLike))
    table = read_table(Path(path), options) if is_file else table_of(path)
    if not table.rows:
        raise ValueError(f"{table.source} has no rows.")
    return examples_of(table, options)


def examples_of(table: Table, options: ReadOptions) -> Examples:
    text_columns, label_column = choose_columns(table, options)
    if options.quoting is None:
        check_no_row_swallowed(table, label_column)
    name, every_row = table.columns[label_column], range(len(table.rows))
    texts = [tuple(_text(table, row, column) for column in text_columns) for row in every_row]
    class_names = [" ".join(label.split()) for label in table.class_names.get(name, ())]
    stored = [_label(table, row, label_column) for row in every_row]
    labels, notes = _one_spelling(_named(stored, class_names) if class_names else stored)

    marks = {label for label in set(labels) if label_key(label) in _UNLABELLED}
    counts = Counter(filter(None, labels))
    # A small class beside two others may stand for "no label", as "-" does in SNLI.
    small = [label for label in counts if 10 * counts[label] < len(labels) and len(counts) > 2]
    if "-" in small and "+" not in counts:
        marks.add("-")
    notes += _doubtful_classes(table, labels, small)
    unlabelled = [row for row in every_row if labels[row] in marks]
    rows = [row for row in every_row if labels[row] not in marks]
    blank = [row for row in rows if not (labels[row] and all(texts[row]))]
    rows = [row for row in rows if labels[row] and all(texts[row])]
    rare = _rare_classes(table, labels, rows)
    if blank and not options.drop_blank:
        raise ValueError(
            " ".join([_blank_message(table, blank, labels, text_columns, name), *rare])
        )
    for kind, dropped in (("marked as unlabelled", unlabelled), ("with a blank cell", blank)):
        if dropped:
            notes.append(f"Left out {len(dropped):,} row(s) {kind}: {table.listed(dropped)}.")
    if not rows:
        raise ValueError(f"{table.source} has no labelled rows. {' '.join(notes)}")
    if (classes := len({labels[row] for row in rows})) > MAX_CLASSES or classes == len(rows) > 20:
        raise ValueError(
            f"{table.source} has {classes:,} different labels in the {len(rows):,} rows of "
            f"column {shown(name)}. Labels must repeat, in at most {MAX_CLASSES:,} classes; "
            "see --label."
        )
    if table.separator and all(texts[row][0][0] == "'" == texts[row][0][-1] for row in rows):
        notes.append(
            "Every text stands between ' and '. If those are quotes, pass --quoting single."
        )
    if unused := [
        column
        for index, column in enumerate(table.columns)
        if column and index not in (*text_columns, label_column)
    ]:
        notes.append(f"Columns not used: {', '.join(map(shown, unused[:20]))}.")
    examples = Examples(
        table.source,
        texts,
        labels,
        table.positions,
        table.unit,
        [table.columns[column] for column in text_columns],
        name,
        table.notes + rare + notes,
        {label: str(number) for number, label in enumerate(class_names)},
    )
    return examples if len(rows) == len(labels) else examples.take(rows)


def _named(numbers: list[str], class_names: list[str]) -> list[str]:
    """``datasets`` gives a row without a label the number -1."""
    names = {"-1": _UNLABELLED[0]} | {str(n): name for n, name in enumerate(class_names)}
    return [names.get(number, number) for number in numbers]


def _blank_message(
    table: Table, blank: list[int], labels: list[str], text_columns: list[int], label_name: str
) -> str:
    first, without_label = blank[0], sum(not labels[row] for row in blank)
    cause = f"column {shown(label_name)} has no label"
    if labels[first]:
        column = next(column for column in text_columns if not _text(table, first, column))
        lack = "no text" if table.rows[first][column] is None else "an empty text"
        cause = f"column {shown(table.columns[column])} has {lack}"
    return (
        f"{table.where(first)}: {cause}. In all, {len(blank):,} of {len(table.rows):,} rows have a "
        f"blank cell ({len(blank) - without_label:,} in the text, {without_label:,} in the label): "
        f"{table.listed(blank)}. Fill them in, or pass --drop-blank to leave them out."
    )


def _rare_classes(table: Table, labels: list[str], rows: list[int]) -> list[str]:
    counts, rare = Counter(labels[row] for row in rows), defaultdict(list)
    for row in rows if len(rows) >= _AMONG_ROWS else ():
        if counts[labels[row]] <= _RARE_ROWS:
            rare[labels[row]].append(row)
    listed = [f"{shown(label)} ({table.listed(own)})" for label, own in list(rare.items())[:10]]
    more = f" and {len(rare) - len(listed)} more" if len(rare) > len(listed) else ""
    note = (
        f"Warning: only one or two rows have the class {', '.join(listed)}{more}. Such a class is "
        "often a second header or a typing slip."
    )
    return [note] if rare else []


def _doubtful_classes(table: Table, labels: list[str], small: list[str]) -> list[str]:
    """Warn of small classes that look like no label, or like several."""
    keys, notes = set(map(label_key, set(labels))), list[str]()
    for label in small:
        parts = [label_key(part.strip()) for part in re.split("[,;|]", label)]
        if label_key(label) in _PLACEHOLDERS:
            advice = "If it means that a row has no label, write 'unlabelled' instead"
        elif len(parts) > 1 and all(parts) and keys.issuperset(parts):
            advice = "It joins the names of other classes, but a row takes one label"
        else:
            continue
        rows = table.listed([row for row, own in enumerate(labels) if own == label])
        notes.append(f"Warning: {shown(label)} counts as a class ({rows}). {advice}.")
        if len(notes) == 5:
            break
    return notes


def _refusal(table: Table, row: int, column: int, cause: str) -> ValueError:
    return ValueError(f"{table.where(row)}: column {shown(table.columns[column])} {cause}.")


def _text(table: Table, row: int, column: int) -> str:
    value = table.rows[row][column]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        value = str(value)  # a review may be "1984"
    if value is None or value != value:
        return ""
    if not isinstance(value, str):
        raise _refusal(table, row, column, f"holds {shown(value)}, which is not a text")
    text = value.strip()
    if not text.isascii() and _SURROGATE.search(text):
        raise _refusal(table, row, column, "holds half of a Unicode surrogate pair")
    return text


def _label(table: Table, row: int, column: int) -> str:
    value = table.rows[row][column]
    if isinstance(value, list) and len(value) < 2:  # as annotation tools export it
        value = value[0] if value else None
    if value is None or value != value:
        return ""
    if not isinstance(value, (str, int, float)):
        raise _refusal(table, row, column, f"holds {shown(value)}, but a row takes one label")
    label = " ".join(str(value).split())
    if whole := WHOLE_NUMBER.fullmatch(label):
        return str(int(whole[1]))
    if _SEVERAL_LABELS.fullmatch(label):  # "4,27" may also be a decimal
        cause = f"holds {shown(value)}, but a row takes one label: a name or a whole number"
        raise _refusal(table, row, column, cause)
    if isinstance(value, float) or re.fullmatch(r"[+-]?\d*[.,]\d+", label):
        cause = f"holds {shown(value)}, but a label is a name or a whole number"
        raise _refusal(table, row, column, cause)
    if _CONTROL.search(label):
        raise _refusal(table, row, column, f"holds {shown(value)}, with an invisible character")
    return label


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
