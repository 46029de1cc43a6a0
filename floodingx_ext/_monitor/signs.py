"""Finds the sign that flooding has given a loss, so that kept gradients are the raw loss's.

A sign changes no cosine within a step, but it does between the steps that a tracker pairs.
"""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from floodingx_ext._monitor.graph import Place, kind_of, size_of
from floodingx_ext._monitor.provenance import Provenance
from floodingx_ext._utils import private


def flooding_sign(roots: Sequence[Place], provenance: Provenance) -> Tensor | None:
    """Return 1 or -1 on the loss's device, or None if the loss is not flooded as a whole."""
    node, user = roots[0][0] if len(roots) == 1 else None, None
    while node is not None and size_of(node, 0) == 1:
        if _is_reflection(node):
            return 1 - 2 * cast(Tensor, private(node, "_saved_condition")).reshape(()).int()
        if _is_written_out(node, user):
            return cast(Tensor, private(node, "_saved_self")).detach().reshape(()).sign()
        terms = [source for source in _sources(node) if not provenance.is_of_weights(source)]
        node, user = terms[0] if len(terms) == 1 else None, node
    return None


def _is_reflection(node: Any) -> bool:
    """Recognise ``where(is_below, 2b - J, J)``, as our functions write it."""
    if kind_of(node) != "WhereBackward0" or len(sources := _sources(node)) != 2:
        return False
    return kind_of(sources[0]).startswith(("Sub", "Rsub")) and _sources(sources[0]) == sources[1:]


def _is_written_out(node: Any, user: Any) -> bool:
    """Recognise the ``abs`` in ``(J - b).abs() + b``."""
    if kind_of(node) != "AbsBackward0" or not kind_of(user).startswith("AddBackward"):
        return False
    (difference,) = _sources(node)
    if len(_sources(user)) > 1 or not kind_of(difference).startswith("SubBackward"):
        return False
    return _sources(difference) == [difference.next_functions[0][0]]


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]
