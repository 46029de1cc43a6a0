"""Catches the gradients that enter the model from outside, in the loop's own backward pass.

So no part of the loss ever runs twice.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._monitor.graph import LEAF, Place, kind_of
from floodingx_ext._monitor.hooks import Table

_OWN_KEY = -1


class Seeds:
    """``edges`` are as in ``Outside``. At ``after_hooks``, the seed is what those hooks leave."""

    def __init__(
        self, edges: Mapping[tuple[Any, int], Place], after_hooks: Mapping[Place, Table]
    ) -> None:
        self._after_hooks = after_hooks
        self._edges: dict[Any, list[tuple[int, Place]]] = defaultdict(list)
        for (node, position), place in edges.items():
            if place not in after_hooks:
                self._edges[node].append((position, place))
        self.found: dict[Place, Tensor] = {}
        self._lock = threading.Lock()  # autograd has a thread for each device

    @contextlib.contextmanager
    def caught(self, losses: Sequence[Any], seeds: Sequence[Any]) -> Iterator[None]:
        """The arguments are those of the loop's call of ``backward``."""
        with contextlib.ExitStack() as stack:
            for node, edges in self._edges.items():
                if node is None:
                    pairs = zip(losses, seeds, strict=False)
                    self._catch(edges, [torch.ones_like(t) if s is None else s for t, s in pairs])
                else:
                    stack.enter_context(node.register_hook(functools.partial(self._catch, edges)))
            for place, table in self._after_hooks.items():
                table[_OWN_KEY] = functools.partial(self._add, place)
                stack.callback(table.pop, _OWN_KEY)
            yield

    def _catch(self, edges: list[tuple[int, Place]], grads: Sequence[Any], *_: object) -> None:
        for position, place in edges:
            self._add(place, grads[position])

    def _add(self, place: Place, grad: Tensor | None) -> None:
        if grad is None:
            return
        with self._lock:
            if place in self.found:
                self.found[place] = self.found[place] + grad.detach()
            else:  # a Function or a hook may write over the gradient that it is given
                self.found[place] = (
                    grad.detach() if kind_of(place[0]) == LEAF else grad.detach().clone()
                )
