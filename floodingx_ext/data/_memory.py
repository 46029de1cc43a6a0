"""Tables that are already in memory: a pandas DataFrame or a ``datasets.Dataset``."""

from typing import Any

from floodingx_ext.data._table import Table

IN_MEMORY = DATA_FRAME, DATASET = "the DataFrame", "the Dataset"


def table_of(data: Any) -> Table:
    """The two types are told by their attributes, so that neither library need be imported."""
    if hasattr(data, "notna") and hasattr(data, "columns"):
        rows = data.astype(object).where(data.notna(), None).to_numpy().tolist()
        rows = [[c.tolist() if hasattr(c, "tolist") else c for c in row] for row in rows]
        return Table(DATA_FRAME, list(map(str, data.columns)), rows, _numbers(rows), unit="row")
    if hasattr(data, "features") and hasattr(data, "with_format"):
        return dataset_table(data, DATASET)
    advice = " Choose one of its splits." if isinstance(data, dict) else ""
    raise TypeError(
        f"The data is a {type(data).__name__}, but must be a path, a DataFrame or a "
        f"datasets.Dataset.{advice}"
    )


def dataset_table(dataset: Any, source: str) -> Table:
    names = {k: v.names for k, v in dataset.features.items() if getattr(v, "names", None)}
    arrow = dataset.with_format("arrow")[:]
    rows = arrow_rows(arrow)
    return Table(source, arrow.column_names, rows, _numbers(rows), unit="row", class_names=names)


def arrow_rows(arrow: Any) -> list[list[Any]]:
    return list(map(list, zip(*map(_cells, arrow.columns), strict=True)))


def _cells(column: Any) -> list[Any]:
    """A value that Python cannot hold becomes its error, which only a column in use reports."""
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError) as error:
        if len(column) == 1:
            return [error.with_traceback(None)]
    return [_cells(column.slice(row, 1))[0] for row in range(len(column))]


def _numbers(rows: list[Any]) -> range:
    return range(1, len(rows) + 1)
