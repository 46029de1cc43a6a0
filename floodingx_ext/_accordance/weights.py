"""Reads the weights of a sum, and leaves them on the device that they are on."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from floodingx_ext._accordance.forms import describe_type
from floodingx_ext._accordance.labels import Array

Weights: TypeAlias = Sequence[float | Tensor] | Array


def read_weights(weights: Weights, count: int) -> Tensor:
    """Return them as ``[1, G]``: float64, or float32 on MPS."""
    values: Any = weights
    if not isinstance(values, Tensor):
        values = _as_tensor(values.tolist() if hasattr(values, "tolist") else values)
    if values.is_complex() or values.is_meta or values.layout != torch.strided:
        raise TypeError("weights must hold real numbers, in a dense tensor or a sequence.")
    if type(values).__name__ == "DTensor":
        raise TypeError("weights is a DTensor. Pass weights.full_tensor() on every rank.")
    if values.ndim != 1 or values.size(0) != count:
        raise ValueError(
            f"weights has shape {tuple(values.shape)}, but grads holds {count} gradients. "
            "Give one number per gradient."
        )
    row: Tensor = _widened(values)[None]
    return row


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_mps else tensor.double()


def _as_tensor(values: Any) -> Tensor:
    if not isinstance(values, Sequence) or isinstance(values, (str, bytes)):
        raise TypeError(
            f"weights must be a sequence or tensor of numbers, not a {type(values).__name__}."
        )
    tensors = [value for value in values if isinstance(value, Tensor)]
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.is_complex():
                raise TypeError(f"weights[{index}] is a tensor, but not of one real number.")
        elif not isinstance(value, (float, int, Real)):
            raise TypeError(f"weights[{index}] is {describe_type(value)}, but must be a number.")
    if not tensors:
        return torch.tensor([float(v) for v in values], dtype=torch.float64, device="cpu")
    like = _widened(next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]))
    return torch.stack(
        [v.reshape(()).to(like) if isinstance(v, Tensor) else like.new_full((), v) for v in values]
    )
