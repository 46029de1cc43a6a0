"""Walks from the loss down to the model's outputs, and refuses data that passes them by.

Only a penalty on the weights belongs to no class.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from floodingx_ext._monitor import foreign
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import LEAF, Place, kind_of, size_of
from floodingx_ext._monitor.rules import node_names
from floodingx_ext._monitor.taps import TAP_NODE

_LINEAR = frozenset(
    node_names("Add Sub Rsub Neg Sum Mean Stack Cat Expand View Squeeze Unsqueeze Clone ToCopy")
)
_SELECTIONS = frozenset(node_names("Where Maximum Minimum"))


class _Gradient(enum.Enum):
    EVEN = enum.auto()  # a number that scales the whole loss has shaped it, and nothing else
    PENALTY = enum.auto()
    OF_DATA = enum.auto()


class _Way(NamedTuple):
    gradient: _Gradient
    output: Sequence[int] | None = None  # the shape of an output without rows that it has passed
    function: str | None = None  # the first Function that it has passed


@dataclasses.dataclass
class Outside:
    entries: list[Place]  # the outputs through which the loss reaches the model
    edges: dict[tuple[Any, int], Place]  # by their node, which is None for a root, and position
    penalised: set[str]
    penalty_places: set[Place]
    has_reentrant_checkpoint: bool
    refusal: ValueError | None = None


def misplaced(shape: Sequence[int], labels: Sequence[int]) -> ValueError:
    if len(labels) > 1:
        return ValueError(
            f"labels has the shape {tuple(labels)}, but the loss uses an output of shape "
            f"{tuple(shape)}. With a label for each token, each output needs the dimensions of the "
            "labels and at least one more. For one-hot labels, give each row's class, as from "
            "argmax."
        )
    message = (
        f"labels has {labels[0]} values, but the loss uses an output of shape {tuple(shape)}, "
        "whose first dimension is not the batch's. The monitor needs one label for each row of the "
        "model's outputs. Let the model return them with the rows first, and with all tokens of "
        "each row, and pick or flatten them in the loss."
    )
    if shape[0] == 2 * labels[0]:
        message += (
            " If the batch joins chosen and rejected texts, pass torch.cat([labels, labels])."
        )
    if shape[0] < labels[0]:
        message += " If the model is called for each task, give each call and its backward a block."
    return ValueError(message)


def walk_outside(
    roots: Sequence[Place], forward: Forward, has_rows: Callable[[Place], object]
) -> Outside:
    """The walk ends at each output that has rows. Any other counts as a part of the loss."""
    found = Outside([], {(None, i): root for i, root in enumerate(roots)}, set(), set(), False)
    rebased, lost = forward.rebased(), {}
    pending = [(root, _Way(_Gradient.EVEN)) for root in roots]
    seen = set()
    while pending:
        place, way = pending.pop()
        node = place[0]
        if (place, way.gradient) in seen:
            continue
        seen.add((place, way.gradient))
        if place in rebased:
            raise ValueError(
                "An output of the model is a view, and was changed in place, so autograd no longer "
                "knows its rows. Change a copy instead, as in logits = logits / 2."
            )
        if output := forward.outputs.get(place):
            if has_rows(place):
                found.entries += [place] if place not in found.entries else []
                continue
            way = way._replace(output=way.output or output.shape)
        if way.gradient is not _Gradient.OF_DATA:
            found.penalty_places.add(place)
        if kind_of(node) != LEAF:
            found.has_reentrant_checkpoint |= foreign.is_reentrant_checkpoint(node)
            edges = _edges_of(place)
            way = _through(place, way, edges, forward)
            for position, source in edges:
                found.edges[node, position] = source
                pending.append((source, way))
        elif name := forward.watched.names.get(id(node.variable)):
            if way.gradient is _Gradient.OF_DATA:
                lost[name] = way
            else:
                found.penalised.add(name)
    found.refusal = _refusal(lost, found, forward) if lost else None
    return found


def _edges_of(place: Place) -> list[tuple[int, Place]]:
    node, output = place
    if (edges := foreign.handed_on(node, output)) is not None:
        return edges
    sources = node.next_functions[:1] if kind_of(node) == TAP_NODE else node.next_functions
    return [edge for edge in enumerate(sources) if edge[1][0] is not None]


def _through(place: Place, way: _Way, edges: list[tuple[int, Place]], forward: Forward) -> _Way:
    """Return what the gradient is on the far side of a node."""
    node, kind = place[0], kind_of(place[0])
    if foreign.handed_on(*place) is not None:
        return way
    name = foreign.function_name(node)
    way = way._replace(function=way.function or name)
    if way.gradient is not _Gradient.EVEN or kind in _LINEAR:
        return way
    if forward.provenance.is_of_weights(node):
        return way._replace(gradient=_Gradient.PENALTY)
    is_unary = len(edges) == 1 or kind in _SELECTIONS
    places = (place, *(source for _, source in edges))
    if is_unary and not name and all(size_of(*own) == 1 for own in places):
        return way
    return way._replace(gradient=_Gradient.OF_DATA)


def _refusal(lost: dict[str, _Way], found: Outside, forward: Forward) -> ValueError:
    watched, ways = forward.watched, list(lost.values())
    if not forward.was_called:
        return ValueError(
            "The model was not called inside the block. Put its forward pass there too, and call "
            "it as model(x)."
        )
    if found.has_reentrant_checkpoint:
        return ValueError(foreign.REENTRANT_ADVICE)
    if shape := next((way.output for way in ways if way.output), None):
        return ValueError(
            f"{misplaced(shape, forward.batch.shape)}{watched.advice_to_leave_out(lost)}"
        )
    message = (
        f"The batch reaches {watched.listed(lost)} by a way that passes no output of the model "
        f"with {forward.size} rows, so the monitor cannot tell that gradient's classes. "
    )
    if fused := next((way.function for way in ways if "FusedLinear" in (way.function or "")), None):
        message += (
            f"The fused loss {fused} never forms the logits. Turn that one kernel off, in Trainer "
            'by liger_kernel_config={"fused_linear_cross_entropy": False}.'
        )
    elif not forward.was_called_whole:
        message += (
            "The model's parts were called, but not the model. Call model(x), not "
            "model.forward(x), and use each parameter inside the call of a module."
        )
    else:
        message += (
            "Let the model return what each term of the loss is computed from, such as its logits, "
            "and use its parameters only inside it. A penalty on the weights alone may stay "
            "outside, if any constant that it multiplies them with is a buffer of the model."
        )
    return ValueError(message + watched.advice_to_leave_out(lost))
