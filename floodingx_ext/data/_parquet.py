"""Parquet files, which may hold a value once and unpack it a million times."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.compute
from pyarrow.parquet import ParquetFile

from floodingx_ext.data._memory import arrow_rows
from floodingx_ext.data._table import MAX_BYTES, Table, check_size

_LEAST_BYTES_IN_A_VALUE = 4


def read_parquet(source: str, content: bytes) -> Table:
    try:
        file = ParquetFile(pyarrow.BufferReader(content))
        _check_unpacked_size(f"{source}, unpacked,", content, file.metadata)
        rows = [row for batch in file.iter_batches(1024) for row in arrow_rows(batch)]
        stated = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise ValueError(f"{source} cannot be read as Parquet: {error}") from None
    features = stated.get("info", {}).get("features", {})
    names = {k: v["names"] for k, v in features.items() if isinstance(v, dict) and "names" in v}
    positions = range(1, len(rows) + 1)
    return Table(source, file.schema_arrow.names, rows, positions, "row", class_names=names)


def _check_unpacked_size(source: str, content: bytes, metadata: Any) -> None:
    """The metadata counts the values, but only the pages tell how long the strings are."""
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    check_size(source, sum(group.total_byte_size for group in groups))
    size = 0
    for index, column in enumerate(metadata.schema):
        values = sum(group.column(index).num_values for group in groups)
        size += values * max(column.length, _LEAST_BYTES_IN_A_VALUE)
        check_size(source, size)
        if column.physical_type == "BYTE_ARRAY":
            for strings in _packed_strings(content, metadata, index):
                size += _unpacked_length(strings)
                check_size(source, size)


def _packed_strings(content: bytes, metadata: Any, index: int) -> Iterator[Any]:
    """Yield a column's strings as dictionaries, or else a few rows at a time."""
    is_json = metadata.schema.column(index).logical_type.type == "JSON"
    for group in range(metadata.num_row_groups):
        chunk = metadata.row_group(group).column(index)
        if is_json or any(encoding.startswith("DELTA") for encoding in chunk.encodings):
            # Arrow reads these into no dictionary. No string is longer than its whole chunk.
            dictionaries, rows = [], MAX_BYTES // (chunk.total_uncompressed_size + 1)
        else:
            dictionaries, rows = [index], chunk.num_values
        reader = pyarrow.BufferReader(content)
        file = ParquetFile(reader, metadata=metadata, read_dictionary=dictionaries)
        for batch in file.iter_batches(max(rows, 1), [group], [chunk.path_in_schema]):
            yield from batch.columns


def _unpacked_length(array: Any) -> int:
    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(lengths.sum(min_count=0).as_py())
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_unpacked_length, array.flatten()))
    if pyarrow.types.is_nested(array.type):
        return _unpacked_length(array.values)
    return int(array.nbytes)
