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
    if hasattr(data, "features") and hasattr(data, "to_dict"):
        return dataset_table(data, DATASET)
    advice = " Choose one of its splits." if isinstance(data, dict) else ""
    raise TypeError(
        f"The data is a {type(data).__name__}, but must be a path, a DataFrame or a "
        f"datasets.Dataset.{advice}"
    )


def dataset_table(dataset: Any, source: str) -> Table:
    columns = dataset.to_dict()
    names = {k: v.names for k, v in dataset.features.items() if getattr(v, "names", None)}
    rows = list(map(list, zip(*columns.values(), strict=True)))
    return Table(source, list(columns), rows, _numbers(rows), unit="row", class_names=names)


def _numbers(rows: list[Any]) -> range:
    return range(1, len(rows) + 1)
