"""Reads labels and batch ids by value."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Protocol, TypeAlias

from floodingx_ext._accordance.forms import BY_LABEL_HINT, Gradients
from floodingx_ext._utils import is_lost_in_replay


class Array(Protocol):
    def tolist(self) -> Any: ...


Label: TypeAlias = int | str
Labels: TypeAlias = Sequence[Label | Array] | Array

_PLAIN_TYPES = ({int}, {str}, {bool})


def read_labels(labels: Labels, argument: str) -> list[Label]:
    """Return Python ints or strings, which compare by value where 0-d tensors would not."""
    given: Any = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(given, list) and (
        not isinstance(given, Sequence) or isinstance(given, (str, bytes))
    ):
        raise TypeError(
            f"{argument} must be a list, array or tensor of ints or strings, "
            f"not a single {type(given).__name__}."
        )
    values: list[Any] = list(given)
    if set(map(type, values)) in _PLAIN_TYPES:
        return values
    plain: list[Label] = []
    for index, item in enumerate(values):
        # torch.compile makes a symbol of a number that changes, and cannot trace hasattr on it.
        is_array = not isinstance(item, (int, float)) and hasattr(item, "tolist")
        value = item.tolist() if is_array else item
        if isinstance(value, list) and len(value) == 1:  # a column, as BCEWithLogitsLoss wants
            value = value[0]
        if not (isinstance(value, (int, str)) or (isinstance(value, float) and value.is_integer())):
            raise TypeError(
                f"{argument}[{index}] is a {type(value).__name__}, but must be one whole number or "
                "string. For soft or one-hot labels, give each row's class, as from argmax."
            )
        plain.append(str.__str__(value) if isinstance(value, str) else int(value))
        if type(plain[-1]) is not type(plain[0]):
            raise TypeError(
                f"{argument}[{index}] is {value!r}, but {argument}[0] is {plain[0]!r}. "
                "Use ints alone or strings alone."
            )
    return plain


def labels_for(gradients: Gradients, labels: Labels, argument: str) -> list[Label]:
    """Read one value per gradient, or name the likely mix-up."""
    if is_lost_in_replay(labels):
        raise ValueError(
            f"{argument} is read on the host while a CUDA graph is captured, so every replay would "
            "use its present values. Pass a list of constant values, or call outside the graph."
        )
    values = read_labels(labels, argument)
    if len(values) == gradients.size:
        return values
    if gradients.stacked and gradients.keys is not None and len(values) == gradients.parameters:
        hint = BY_LABEL_HINT
    elif argument == "labels" and len(set(values)) == gradients.size:
        hint = (
            "These look like the batch's labels, one per row, beside one gradient per class. "
            "Pass the class of each gradient instead, in the gradients' order."
        )
    else:
        hint = "Give one value per gradient."
    raise ValueError(
        f"{argument} has {len(values)} values, but grads holds {gradients.size} gradients. {hint}"
    )


def index_values(values: list[Label]) -> list[int]:
    """Number the distinct values in the order of their first appearance."""
    seen: dict[Label, int] = {}
    return [seen.setdefault(value, len(seen)) for value in values]


def pairable_indices(gradients: Gradients, labels: Labels, argument: str) -> list[int]:
    """Number the values. Two classes and two batches are enough for a pair that differs in both."""
    values = labels_for(gradients, labels, argument)
    indices = index_values(values)
    if not any(indices):
        unit = "classes" if argument == "labels" else "batches"
        raise ValueError(
            f"Every value of {argument} is {values[0]!r}, so there is no pair to average over: "
            f"accordance compares gradients of different {unit}."
        )
    return indices


def pairs_across(sizes: Collection[int]) -> int:
    """Count the pairs of items that lie in different groups, given the size of each group."""
    return math.comb(sum(sizes), 2) - sum(math.comb(size, 2) for size in sizes)
