"""Notices a loop that floods each micro-batch, where it should flood each optimizer step."""

import math

import torch
from torch import Tensor

from floodingx_ext._utils import read_numbers, warn_caller

_CALLS_TO_BE_SURE = 2  # a warm-up's first step has a learning rate of 0, and changes no weight
_STEPS_TO_BE_SURE, _MOST_CALLS = 3, 64


class AccumulationWatch:
    """Looks at a run's first calls only, since a loop keeps its shape."""

    def __init__(self, model: torch.nn.Module):
        self._model = model
        self._weights: tuple[int, Tensor] | None = None
        self._calls = self._calls_without_step = self._steps_in_a_row = 0

    def note_call(self) -> None:
        self._calls += 1
        if (
            self._calls > _MOST_CALLS
            or self._steps_in_a_row >= _STEPS_TO_BE_SURE
            or self._calls_without_step >= _CALLS_TO_BE_SURE
        ):
            return
        # Sharded parameters are left out, since reading one would wait for the other ranks.
        own = [p for p in self._model.parameters() if type(p) is torch.nn.Parameter]
        if not (trained := [p for p in own if p.requires_grad]):
            return
        version = sum(getattr(p, "_version", 0) for p in trained)
        values = trained[-1].detach().flatten()[:64].clone()
        before, self._weights = self._weights, (version, values)
        if before is None:
            return
        # Only fused optimizers, which leave the version alone, make this wait for the device.
        if before[0] != version or not torch.equal(before[1].to(values), values):
            self._steps_in_a_row += 1
            return
        self._steps_in_a_row = 0
        # A step that a GradScaler skipped leaves the weights alone too, but no usable gradient.
        sizes = read_numbers([p.grad.to_dense().norm() for p in trained if p.grad is not None])
        self._calls_without_step += 0 < sum(sizes) < math.inf
        if self._calls_without_step == _CALLS_TO_BE_SURE:
            warn_caller(
                "Flooding was called again before the optimizer had stepped, so each micro-batch "
                "gets a sign of its own. With gradient accumulation, call backward on the plain "
                "loss, and reverse_gradients once before the step. In Lightning, use "
                "floodingx_ext.lightning.FloodingCallback."
            )
