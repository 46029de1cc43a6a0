"""JSON lines, a JSON array, or such an array under a key of an object."""

import json
from collections.abc import Sequence
from typing import Any

from floodingx_ext.data._bytes import Lines
from floodingx_ext.data._table import ReadOptions, Table, chosen_part, shown

_MAX_KEYS = 200


def read_json(source: str, text: str, suffix: str, options: ReadOptions) -> Table:
    numbered = ((number, line) for number, line in enumerate(Lines(text), 1) if line.strip())
    first, second = next(numbered, None), next(numbered, None)
    if first is None:
        raise ValueError(f"{source} is empty.")
    is_by_line = first[1].strip().startswith("{") and first[1].rstrip().endswith("}")
    if is_by_line and (second or suffix != ".json"):
        lines = [(number, line) for number, line in enumerate(Lines(text), 1) if line.strip()]
        records = [_parsed(source, line, number) for number, line in lines]
        return _table(source, records, [number for number, _ in lines], "line")
    content = _parsed(source, text, 1)
    if isinstance(content, dict):
        lists = {
            k: v for k, v in content.items() if isinstance(v, list) and v and isinstance(v[0], dict)
        }
        if lists:
            content = lists[chosen_part(source, list(lists), options, "key")]
        elif all(isinstance(value, (list, dict)) for value in content.values()):
            raise ValueError(
                f"{source} holds an object with no list of rows in it. Save it with one object for "
                'each row, as pandas does with orient="records".'
            )
    records = content if isinstance(content, list) else [content]
    return _table(source, records, range(1, len(records) + 1), "row")


def _parsed(source: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too large or too deeply nested")
        line = first_line + getattr(error, "lineno", 1) - 1
        raise ValueError(f"{source}, line {line} is not JSON ({cause}).") from None


def _table(source: str, records: list[Any], positions: Sequence[int], unit: str) -> Table:
    for position, record in zip(positions, records, strict=True):
        if not isinstance(record, dict):
            raise ValueError(
                f"{source}, {unit} {position} holds {shown(record)}, but each {unit} must hold one "
                "object, with a text and a label."
            )
    # A column that is used is in nearly every record, so the first few name them all.
    columns = list(dict.fromkeys(key for record in records[:20] for key in record))
    if len(columns) > _MAX_KEYS:
        raise ValueError(f"{source} has {len(columns):,} keys, but the limit is {_MAX_KEYS}.")
    rows = [[record.get(column) for column in columns] for record in records]
    return Table(source, columns, rows, positions, unit)
