"""Batches as data loaders give them: dicts, dataclasses, or tuples such as (inputs, labels)."""

import contextlib
import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from floodingx_ext._accordance import Label, Labels, read_labels
from floodingx_ext._utils import to_device

LabelField: TypeAlias = str | int | Callable[[Any], Labels] | None

IGNORED = -100  # the label that torch's losses and transformers pass over

LABELS_ADVICE = "Pass labels= with the key, the position or a function that gives each row's class."


def labels_of(batch: Any, index: int, field: LabelField = None) -> list[Label]:
    labels = label_field(batch, index, field)
    try:
        return read_labels(labels, f"The labels of batches[{index}]")
    except TypeError as error:
        raise TypeError(f"{error} {LABELS_ADVICE}") from None


def label_field(batch: Any, index: int, field: LabelField) -> Any:
    if callable(field):
        return field(batch)
    fields = _fields(batch)
    found = f"is a {type(batch).__name__}"
    if fields is not None:
        for key in ("labels", "label") if field is None else (field,):
            if key in fields:
                return fields[key]
        found = f"has the fields {', '.join(map(repr, fields))}"
    elif isinstance(batch, (tuple, list)):
        if isinstance(field, str) and field in getattr(batch, "_fields", ()):
            return getattr(batch, field)
        if field is None and len(batch) > 1:
            if any(map(_could_be_labels, batch[1:-1])):
                raise ValueError(
                    f"Several of the {len(batch)} items of batches[{index}] could be its labels, "
                    f"as in (inputs, labels, index). {LABELS_ADVICE}"
                )
            return batch[-1]
        if isinstance(field, int) and -len(batch) <= field < len(batch):
            return batch[field]
        found = f"has {len(batch)} items"
    if field is not None:
        raise ValueError(f"labels is {field!r}, but batches[{index}] {found}.")
    raise TypeError(
        f"batches[{index}] has no labels in a field 'labels' or 'label', or as the last item of a "
        f"tuple: it {found}. {LABELS_ADVICE}"
    )


def _could_be_labels(item: Any) -> bool:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return item.shape[1:] in ((), (1,)) and bool(read_labels(item, "labels"))
    return False


def _fields(batch: Any) -> Mapping[Any, Any] | None:
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


def rows_by_class(labels: Sequence[Label]) -> dict[Label, list[int]]:
    members: dict[Label, list[int]] = defaultdict(list)
    for row, label in enumerate(labels):
        members[label].append(row)
    return dict(sorted(members.items()))


def take_rows(batch: Any, rows: Tensor, size: int) -> Any:
    """Cut every tensor, array or list of ``size`` rows down to ``rows``. Types stay as they are."""
    return _mapped(batch, lambda value: _take(value, rows, size))


def moved(value: Any, device: torch.device) -> Any:
    """Move the CPU tensors of a batch. Those on another device were put there on purpose."""
    if isinstance(value, Tensor):
        return to_device(value, device) if value.is_cpu else value
    if _fields(value) is not None or isinstance(value, (list, tuple)):
        return _mapped(value, lambda item: moved(item, device))
    return value


def _mapped(batch: Any, change: Callable[[Any], Any]) -> Any:
    if (fields := _fields(batch)) is None:
        parts = list(map(change, batch))
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    taken = {key: change(value) for key, value in fields.items()}
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return type(batch)(taken)  # type: ignore[call-arg]
    part = copy.copy(batch)
    for key, value in taken.items():
        if isinstance(part, MutableMapping):
            part[key] = value
        else:
            object.__setattr__(part, key, value)  # the dataclass may be frozen
    return part


def _take(value: Any, rows: Tensor, size: int) -> Any:
    if _fields(value) is not None:
        return take_rows(value, rows, size)
    if hasattr(value, "shape"):
        if tuple(value.shape[:1]) != (size,):
            return value
        return value[to_device(rows, value.device) if isinstance(value, Tensor) else rows.tolist()]
    if not isinstance(value, (list, tuple)):
        return value
    holds_fields = all(isinstance(item, Tensor) and item.shape[:1] == (size,) for item in value)
    if holds_fields or len(value) != size:
        return take_rows(value, rows, size)
    items = [value[row] for row in rows.tolist()]
    return tuple(items) if isinstance(value, tuple) else items
