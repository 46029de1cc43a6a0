"""Reads autograd's graph as it is, with no regard to rows."""

import contextlib
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

Place: TypeAlias = tuple[Any, int]  # a node, and the number of one of its results

LEAF = "AccumulateGrad"


def place_of(value: Tensor | GradientEdge) -> Place:
    return (get_gradient_edge(value) if isinstance(value, Tensor) else value)[:2]


def node_of(tensor: Tensor) -> Any:
    """Under ``no_grad`` no node is made, and asking a view that was changed there would raise."""
    return tensor.grad_fn if torch.is_grad_enabled() else None


def kind_of(node: Any) -> str:
    return type(node).__name__


def shape_of(node: Any, output: int) -> Sequence[int]:
    shape: Sequence[int] = node._input_metadata[output].shape
    return shape


def size_of(node: Any, output: int) -> int:
    return math.prod(shape_of(node, output))


class Subgraph:
    """The nodes that a gradient can reach from ``roots``, which are among them."""

    def __init__(
        self,
        roots: Iterable[Any],
        sources_of: Callable[[Any], Iterable[Place]] = operator.attrgetter("next_functions"),
    ):
        self.nodes = set(roots)
        self._users: dict[Any, list[Any]] = defaultdict(list)
        self.fed: set[Place] = set()  # the places that another of the nodes gives a gradient
        pending = list(self.nodes)
        while pending:  # not by recursion: a graph may be thousands of nodes deep
            node = pending.pop()
            for place in sources_of(node):
                if (source := place[0]) is not None:
                    self.fed.add(place)
                    self._users[source].append(node)
                    if source not in self.nodes:
                        self.nodes.add(source)
                        pending.append(source)

    def leaves(self) -> dict[int, Any]:
        """Return the nodes of the leaf tensors, by the tensors' ids."""
        return {id(node.variable): node for node in self.nodes if kind_of(node) == LEAF}

    def leading_to(self, ends: Iterable[Any]) -> set[Any]:
        """Return the nodes that have to run for the gradients of ``ends``."""
        found: set[Any] = set()
        pending = list(ends)
        while pending:
            users = set(self._users.get(pending.pop(), ())) - found
            found |= users
            pending += users
        return found


def saved_by(node: Any) -> list[Any]:
    """Return the records of the tensors that a node has saved, without unpacking them."""
    records: list[Any] = []
    kind: Any = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # they have been freed
            own = getattr(node, name)
            records += own if isinstance(own, tuple) else [own]
    return [record for record in records if record is not None]


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def release(nodes: Iterable[Any]) -> None:
    """Free the saved tensors, as a backward pass without ``retain_graph`` would have.

    A loop holds its loss, and so the graph, until the next forward pass has ended.
    """
    for node in nodes:
        for record in saved_by(node):
            with contextlib.suppress(RuntimeError):  # it is None, freed, or has hooks already
                record.register_hooks(lambda _: None, _refuse_second_backward)


def _refuse_second_backward(_: None) -> Any:
    raise RuntimeError(
        "Trying to backward through the graph a second time, but its saved tensors have been "
        "freed. Pass retain_graph=True to the first call."
    )
