"""Finds the rows of an output whose lines were picked from the batch, as by ``hidden[mask]``."""

import math
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._monitor import foreign
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import LEAF, Place, kind_of, shape_of, size_of
from floodingx_ext._monitor.moves import Move
from floodingx_ext._monitor.rows import Layout, Lines
from floodingx_ext._monitor.rules import KEEP_STRIDE, RULES, input_stride
from floodingx_ext._monitor.taps import TAP_NODE


def layout_of_picked(output: Place, forward: Forward) -> Layout | None:
    shape, batch = forward.outputs[output].shape, forward.batch
    if forward.gathers.has_reordered:  # so a source's first dimension may not follow the labels
        return None
    found = [_rows_of(node, move, forward) for node, move in _picks(output, shape, forward)]
    if (rows := next(iter(found), None)) is None:
        return None
    if any(own is None or not torch.equal(own, rows) for own in found[1:]):
        return None
    if batch.distinct == 1:
        return Layout(batch, 1)
    if shape[0] == batch.distinct and _is_a_reordering(rows.tolist()):
        return None  # it may as well be the source that has the rows in another order
    return Layout(Lines(batch, rows), 1).in_values(math.prod(shape[1:]))


def _is_a_reordering(rows: list[int]) -> bool:
    return rows != sorted(rows) == list(range(len(rows)))


def _picks(output: Place, shape: tuple[int, ...], forward: Forward) -> list[tuple[Any, Move]]:
    """Return the nearest gathers whose lines become those of the output."""
    count, found = shape[0], []
    pending, seen = [(output, math.prod(shape[1:]))], set()
    while pending:
        (node, number), stride = item = pending.pop()
        if item in seen or node is None or kind_of(node) == LEAF:
            continue
        seen.add(item)
        move, sources = forward.moves.get(node), node.next_functions
        if move and not move.puts and (move.width == stride or count < 2):
            if size_of(node, number) == count * move.width:
                found.append((node, move))
        elif count < 2:  # one line or none has no axis to follow
            pending += [(source, stride) for source in sources]
        elif kind_of(node) in KEEP_STRIDE:
            pending.append((sources[0], stride))
        elif kind_of(node) == TAP_NODE:
            items, rest = divmod(stride, node.layer.features)
            if "input" in node.roles and not rest:
                pending.append((sources[1], items * node.layer.input_features))
        elif (edges := foreign.handed_on(node, number)) is not None:
            pending += [(source, stride) for _, source in edges]
        elif rule := RULES.get(kind_of(node)) or forward.rules.get(node):
            for position, source in enumerate(sources):
                if source[0] and (own := input_stride(rule, node, number, position, stride, count)):
                    pending.append((source, own))
    return [own for own in found if not _is_of_weights(own[0].next_functions[0][0], forward)]


def _is_of_weights(node: Any, forward: Forward) -> bool:
    return kind_of(node) == LEAF or forward.provenance.is_of_weights(node)


def _rows_of(node: Any, move: Move, forward: Forward) -> Tensor | None:
    """The source must hold the batch's tokens with the rows first, if only before a view."""
    (source, number), leading = node.next_functions[0], forward.batch.shape
    stride, rest = divmod(math.prod(move.shape), math.prod(leading))
    if rest or (stride < 2 and len(leading) == 1):
        return None
    while tuple(shape_of(source, number)[: len(leading)]) != leading:
        if kind_of(source) not in KEEP_STRIDE:
            return None
        source, number = source.next_functions[0]
    lines = move.lines()
    return None if lines is None else lines // stride
