"""Notices a loop that floods each micro-batch, where it should flood each optimizer step."""

import math

import torch

from floodingx_ext._utils import warn_caller

_CALLS_TO_BE_SURE = 2  # a warm-up's first step has a learning rate of 0, and changes no weight


class AccumulationWatch:
    def __init__(self, model: torch.nn.Module):
        self._model = model
        self._weights: object = None
        self._calls_without_step = 0

    def note_call(self) -> None:
        if self._calls_without_step >= _CALLS_TO_BE_SURE:
            return
        # Sharded parameters are left out, since reading one would wait for the other ranks.
        own = [p for p in self._model.parameters() if type(p) is torch.nn.Parameter]
        if not (trained := [p for p in own if p.requires_grad]):
            return
        # Fused optimizers change the values and not the version.
        weights = sum(p._version for p in trained), trained[-1].detach().flatten()[:64].tolist()
        before, self._weights = self._weights, weights
        if before != weights:
            return
        # A step that a GradScaler skipped leaves the weights alone too, but no usable gradient.
        sizes = [p.grad.to_dense().norm().item() for p in trained if p.grad is not None]
        self._calls_without_step += 0 < sum(sizes) < math.inf
        if self._calls_without_step == _CALLS_TO_BE_SURE:
            warn_caller(
                "Flooding was called again before the optimizer had stepped, so each micro-batch "
                "gets a sign of its own. With gradient accumulation, call backward on the plain "
                "loss, and reverse_gradients once before the step. In Lightning, use "
                "floodingx_ext.lightning.FloodingCallback."
            )
