"""Batches as data loaders give them: dicts, or tuples such as (inputs, labels)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from floodingx_ext._accordance import Label, read_labels


def labels_of(batch: Any, index: int) -> list[Label]:
    return read_labels(_label_field(batch, index), f"The labels of batches[{index}]")


def _label_field(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        for key in ("labels", "label"):
            if key in batch:
                return batch[key]
    elif isinstance(batch, (tuple, list)) and len(batch) > 1:
        return batch[-1]
    raise TypeError(
        f"batches[{index}] has no labels. A batch is a dict with the key 'labels' or 'label', "
        "or a tuple whose last item is the labels."
    )


def take_rows(batch: Any, rows: Tensor, size: int) -> Any:
    """Cut every tensor, array or list of ``size`` rows in the batch down to ``rows``."""
    if isinstance(batch, Mapping):
        return {key: _take(value, rows, size) for key, value in batch.items()}
    parts = [_take(value, rows, size) for value in batch]
    return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)


def _take(value: Any, rows: Tensor, size: int) -> Any:
    if hasattr(value, "shape"):
        if tuple(value.shape[:1]) != (size,):
            return value
        return value[rows.to(value.device) if isinstance(value, Tensor) else rows.tolist()]
    if not isinstance(value, (Mapping, list, tuple)):
        return value
    holds_fields = isinstance(value, Mapping) or all(
        isinstance(item, Tensor) and item.shape[:1] == (size,) for item in value
    )
    if holds_fields or len(value) != size:
        return take_rows(value, rows, size)
    return [value[row] for row in rows.tolist()]
