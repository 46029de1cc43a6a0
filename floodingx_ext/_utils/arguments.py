"""Checks on the arguments of public calls. Each error names the argument."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor


def checked_level(level: float, argument: str) -> float:
    if isinstance(level, bool) or not isinstance(level, (float, int, Real)):
        raise TypeError(f"{argument} must be a number, not {type(level).__name__}.")
    if not 0 <= level < math.inf:
        raise ValueError(f"{argument} must be finite and at least 0, not {level}.")
    return float(level)


def check_loss(loss: object, name: str) -> None:
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {found}.")
    if loss.numel() != 1:
        raise ValueError(
            f"{name} has shape {tuple(loss.shape)}, but must be the batch's mean loss. "
            "Pass loss.mean()."
        )


def checked_count(count: int, argument: str, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, (int, Integral)):
        raise TypeError(f"{argument} must be an int, not {type(count).__name__}.")
    if count < least:
        raise ValueError(f"{argument} must be at least {least}, not {count}.")
    return int(count)


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
