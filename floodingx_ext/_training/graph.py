"""What a loss's autograd graph shows for certain."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_BATCH_STATISTICS = "batch statistics"


def operations_of(loss: Tensor) -> frozenset[str]:
    """Return the names of all operations that the loss was computed with."""
    seen: set[Any] = {loss.grad_fn} - {None}
    pending = list(seen)
    while pending:  # not by recursion: a loss may be added up over thousands of time steps
        for source, _ in pending.pop().next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                pending.append(source)
    names = {node.name() for node in seen}
    norms = (node for node in seen if "BatchNorm" in node.name())
    if any(getattr(node, "_saved_training", True) for node in norms):
        names.add(_BATCH_STATISTICS)
    return frozenset(names)


def uses_batch_statistics(operations: frozenset[str]) -> bool:
    return _BATCH_STATISTICS in operations


def gradient_of(loss: Tensor, parameters: dict[Any, Tensor], title: str) -> Sequence[Tensor | None]:
    grads: Sequence[Tensor | None] = [None]
    if loss.requires_grad:
        # Backward follows the forward's types by itself.
        with torch.autocast(loss.device.type, enabled=False):
            grads = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    # Such a checkpoint hides its parameters from the graph, so that they look unused.
    if any(grad is None for grad in grads) and "CheckpointFunctionBackward" in operations_of(loss):
        raise ValueError(
            "loss_fn uses reentrant checkpointing, which gives gradients only through backward. "
            "Pass use_reentrant=False to torch.utils.checkpoint."
        )
    if all(grad is None for grad in grads):
        raise ValueError(
            f"The result of loss_fn for {title} does not depend on the parameters. "
            "Compute it from the model inside loss_fn, outside inference mode."
        )
    return grads
