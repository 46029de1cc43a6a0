"""Refuses a ``loss_fn`` that closes over the loop's batch, and so gives every class one gradient.

Equal gradients alone prove nothing, since correct losses can have them. So the loss runs on
inputs of different sizes, and all that it saves for its backward pass is compared.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._model import random_state_kept


def check_argument_is_used(
    loss_fn: Callable[[Any], Tensor],
    arguments: Sequence[Any],
    parameters: Iterable[Tensor],
    example: str,
) -> None:
    """A later one of ``arguments`` is tried only if the earlier ones gave the same."""
    is_ignored, listed = False, list(parameters)
    with contextlib.suppress(Exception):  # failing on one of these inputs is a way of using it
        first = _trace(loss_fn, arguments[0], listed)
        others = (_trace(loss_fn, argument, listed) for argument in arguments[1:])
        is_constant = all(len(o) == len(first) and all(map(_are_equal, o, first)) for o in others)
        # A loss may well be a constant 0 for so few rows, as when it finds no triplet in them.
        is_ignored = is_constant and first[-1].requires_grad and bool(first[-1] != 0)
    if is_ignored:
        raise ValueError(
            "loss_fn ignores its argument: it computes the same for different rows, so all classes "
            "would have one gradient. It may be using the loop's batch. Compute the loss from the "
            f"argument, as in {example}."
        )


def _trace(
    loss_fn: Callable[[Any], Tensor], argument: Any, parameters: list[Tensor]
) -> list[Tensor]:
    """Return the tensors that the loss saves, and then the loss."""
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with random_state_kept(parameters), torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        loss = loss_fn(argument)
    return [*saved, loss]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    if one.layout != torch.strided:
        return torch.equal(one.to_sparse_coo().values(), other.to_sparse_coo().values())
    return one.is_set_to(other) or torch.equal(one, other)
