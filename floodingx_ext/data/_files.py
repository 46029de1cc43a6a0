"""Opens a file by its suffix: Parquet, JSON lines, or else separated text."""

import json
from pathlib import Path
from typing import Any

from floodingx_ext.data._separated import read_separated
from floodingx_ext.data._table import ReadOptions, Table, check_size, shown

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_KEYS = 200


def read_table(path: Path, options: ReadOptions) -> Table:
    if not path.is_file():
        raise ValueError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    check_size(path, path.stat().st_size)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        table = _read_parquet(path)
    elif path.suffix.lower() in JSON_SUFFIXES:
        table = _read_json_lines(path)
    else:
        table = read_separated(str(path), _lines(path), options)
    if not table.rows:
        raise ValueError(f"{path} has no rows.")
    return table


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line} is not UTF-8 text. Save it as UTF-8.") from None


def _lines(path: Path) -> list[str]:
    return read_text(path).split("\n")  # splitlines would also cut at U+2028 and form feeds


def _read_json_lines(path: Path) -> Table:
    records: list[dict[str, Any]] = []
    positions = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large or too deeply nested")
            raise ValueError(
                f"{path}, line {number} is not JSON ({cause}). Each line must hold one object."
            ) from None
        if not isinstance(record, dict):
            raise ValueError(
                f"{path}, line {number} holds {shown(record)}, but each line must hold one object."
            )
        records.append(record)
        positions.append(number)
    # A column that is used must be in every record, so the first few name them all.
    columns = list(dict.fromkeys(key for record in records[:20] for key in record))
    if len(columns) > _MAX_KEYS:
        raise ValueError(f"{path} has {len(columns):,} keys, but the limit is {_MAX_KEYS}.")
    rows = [[record.get(column) for column in columns] for record in records]
    return Table(str(path), columns, rows, positions)


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        check_size(f"{path}, unpacked,", file.metadata.num_rows * 8)
        rows: list[list[Any]] = []
        size = 0
        for batch in file.iter_batches(1024):  # the metadata hides what dictionaries expand to
            size += batch.nbytes
            check_size(f"{path}, unpacked,", size)
            rows += map(list, zip(*(column.to_pylist() for column in batch.columns), strict=True))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    return Table(str(path), file.schema_arrow.names, rows, range(1, len(rows) + 1), unit="row")
