"""The flooded loss."""

import torch
from torch import Tensor

from floodingx_ext._utils import check_loss, checked_level, is_below


def flood(loss: Tensor, level: float | Tensor) -> Tensor:
    """Reflect ``loss`` about ``level``, so that a step taken below the level climbs.

    Pass the batch's mean loss: flooding each sample's loss is a different method. At and above
    the level, the loss and its gradient come back unchanged. ``level`` may be a one-element
    tensor, whose value is then not checked, because that would synchronise the device.

    >>> flood(torch.tensor(0.125), level=0.25)
    tensor(0.3750)
    """
    check_loss(loss, "loss")
    if not isinstance(level, Tensor):
        level = checked_level(level, "level")
    elif level.numel() == 1:
        level = level.detach().reshape(())
    else:
        raise ValueError(f"level has shape {tuple(level.shape)}, but must be one number.")
    return reflected(loss, level, is_below(loss, level))


def reflected(loss: Tensor, level: float | Tensor, is_reversed: Tensor) -> Tensor:
    # Not |loss - level| + level: that rounds the loss, and has gradient 0 at the level.
    return torch.where(is_reversed, 2 * level - loss, loss)
