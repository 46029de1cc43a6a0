"""Takes a loss's gradient, and reads what its autograd graph shows for certain."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from floodingx_ext._utils import private, read_numbers

MONITOR_ADVICE = (
    "AccordanceMonitor takes the classes' gradients from one pass over the whole batch: "
    "monitor = AccordanceMonitor(model), and then `with monitor(labels): loss.backward()`."
)
_BATCH_STATISTICS = (
    "{} takes statistics from its batch, so a pass over one class's rows would give it those of "
    "that class alone. Let it use running statistics, with track_running_stats=True and eval(). Or "
    f"keep it as it is: {MONITOR_ADVICE}"
)

_FIRST_SCALE, _SCALE_STEP = 2.0**14, 16  # float16 ends at 2**16
_LEAST_LOSS = 2.0**-24  # a cross-entropy below this is 0 in float32, though its gradient is not


def _nodes(loss: Tensor) -> set[Any]:
    seen: set[Any] = {loss.grad_fn} - {None}
    pending = list(seen)
    while pending:  # not by recursion: a loss may be added up over thousands of time steps
        for source, _ in pending.pop().next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                pending.append(source)
    return seen


def leaves_of(loss: Tensor) -> list[Tensor]:
    return [node.variable for node in _nodes(loss) if hasattr(node, "variable")]


def check_layer(layer: torch.nn.Module, _: object = None) -> None:
    """Refuse a layer that takes statistics from its batch. A graph lacks the frozen ones."""
    learns = layer.training and getattr(layer, "track_running_stats", False)
    if learns or (isinstance(layer, _BatchNorm) and layer.running_mean is None):
        raise ValueError(_BATCH_STATISTICS.format(type(layer).__name__))


def check_graph(loss: Tensor) -> None:
    """Refuse a call of ``batch_norm`` on the batch's statistics, also one that has no layer."""
    for node in _nodes(loss):
        is_training = "BatchNorm" in node.name() and getattr(node, "_saved_training", True)
        # Instance normalisation is such a call too, but on a batch of one.
        if is_training and private(node, "_input_metadata")[0].shape[0] > 1:
            raise ValueError(_BATCH_STATISTICS.format("BatchNorm"))


def uses_float16(loss: Tensor) -> bool:
    results = (result for node in _nodes(loss) for result in private(node, "_input_metadata"))
    return any(result.dtype == torch.float16 for result in results)


def gradient_of(
    loss: Tensor, parameters: dict[Any, Tensor], title: str, *, retain_graph: bool = False
) -> Sequence[Tensor | None]:
    grads: Sequence[Tensor | None] = [None]
    try:
        if loss.requires_grad:
            # Backward follows the forward's types by itself.
            with torch.autocast(loss.device.type, enabled=False):
                grads = torch.autograd.grad(
                    loss, list(parameters.values()), retain_graph=retain_graph, allow_unused=True
                )
    except RuntimeError as error:
        if "through the graph a second time" not in str(error):
            raise
        raise ValueError(
            f"The result of loss_fn for {title} comes from a forward pass that ran outside "
            "loss_fn, and whose graph an earlier backward pass has freed. Call the model inside "
            f"loss_fn, on the rows that it is given. Or keep your loop: {MONITOR_ADVICE}"
        ) from error
    # Such a checkpoint hides its parameters from the graph, so that they look unused.
    if any(grad is None for grad in grads) and any(
        node.name() == "CheckpointFunctionBackward" for node in _nodes(loss)
    ):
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


def scaled_gradient_of(
    loss: Tensor, value: float, parameters: dict[Any, Tensor], title: str
) -> Sequence[Tensor | None]:
    """Return the gradient times a power of two that keeps it within the range of float16.

    ``value`` is the loss's. A small loss has small gradients, and so starts from a larger scale.
    """
    size = min(max(abs(value), _LEAST_LOSS), 1) if math.isfinite(value) else 1
    scale = _FIRST_SCALE * 2.0 ** -math.ceil(math.log2(size))
    while True:
        grads = gradient_of(loss.float() * scale, parameters, title, retain_graph=True)
        if scale <= 1 or math.isfinite(_size_of(grads)):
            return grads
        scale /= _SCALE_STEP


def _size_of(gradient: Sequence[Tensor | None]) -> float:
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradient if g is not None]
    peaks = [values.abs().max() for values in dense if values.numel()]
    return sum(read_numbers(peaks))
