"""Tells a further micro-batch from a new step: a step is whatever adds up in ``.grad``."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from floodingx_ext._accordance import is_sharded
from floodingx_ext._utils import read_numbers, require

_TRAILS: "weakref.WeakSet[Trail]" = weakref.WeakSet()


class _Mark(NamedTuple):
    parameter: Tensor
    version: int
    grad: "weakref.ref[Tensor]"


class Trail:
    """Remembers how the last backward pass left the parameters.

    One that has moved, or whose gradient was cleared, proves a new step. An untouched one proves
    nothing: the gradients of those that the optimizer lacks pile up in any loop.
    """

    def __init__(self, reads_shards: bool = False) -> None:
        """Ranks whose trails read their own shards may come to different answers."""
        require(Tensor, "_version")
        self._reads_shards = reads_shards
        self._marks: list[_Mark] = []
        self._peaks: list[Tensor] = []
        self._passes_to_measure = 1
        self.optimizer_steps = 0  # of any optimizer
        _hear_of_optimizer_steps()
        _TRAILS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of a model has no gradients

    def mark(self, parameters: Sequence[Tensor]) -> None:
        self._marks = [
            _Mark(parameter, parameter._version, weakref.ref(grad))
            for parameter in parameters
            if (grad := parameter.grad) is not None
        ]
        self._peaks = self._peaks_now() if self._passes_to_measure else []
        self._passes_to_measure = max(self._passes_to_measure - 1, 0)

    def forget(self) -> None:
        self._marks = []

    def goes_on(self) -> bool:
        """Return whether the next backward pass would add to the last, at the same weights."""
        return self.looks_untouched() and self.is_uncleared()

    def looks_untouched(self) -> bool:
        """This reads no value, and is False after any ordinary step."""
        return bool(self._marks) and all(
            parameter._version == version and (own := grad()) is not None and own is parameter.grad
            for parameter, version, grad in self._marks
        )

    def is_uncleared(self) -> bool:
        """Only the values tell zeroing from clipping. This waits for the device."""
        self._passes_to_measure = 2  # of which one is followed by a step, if there are two a step
        now = self._peaks_now()
        values = read_numbers([*now, *self._peaks])
        before = values[len(now) :] or [math.inf] * len(now)
        kept = [peak != 0 for peak, earlier in zip(values, before, strict=False) if earlier != 0]
        return bool(kept) and all(kept)

    def _peaks_now(self) -> list[Tensor]:
        # Reading a whole sharded gradient would wait for the other ranks.
        found: list[Any] = [mark.parameter.grad for mark in self._marks]
        grads = (
            g.to_local() if is_sharded(g) else g
            for g in found
            if self._reads_shards or not is_sharded(g)
        )
        dense = (g.coalesce().values() if g.is_sparse else g for g in grads if g is not None)
        return [
            torch.linalg.vector_norm(values.detach(), math.inf if values.numel() else 1)
            for values in dense
        ]

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer_steps += 1
        own = {id(mark.parameter) for mark in self._marks}
        if own and not own.isdisjoint(map(id, parameters_of(optimizer))):
            self._end_step(optimizer)

    def _end_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.forget()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def _hear_of_optimizer_steps() -> None:
    """A fused optimizer leaves the versions of its tensors alone."""

    def tell(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            for trail in list(_TRAILS):
                trail._note_step(optimizer)

    register_optimizer_step_post_hook(tell)
