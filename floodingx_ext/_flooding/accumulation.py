"""Refuses a loop that floods each micro-batch, where it should flood each optimizer step.

Calls prove nothing: validation and line searches make many between two steps. The mistake shows
when a flooded loss's backward pass is about to add to the gradient of an earlier one.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from floodingx_ext._model import Trail
from floodingx_ext._utils import private

_MOST_FALSE_ALARMS = 3  # each waits for the device
_MESSAGE = (
    "flooding(loss) was called for several losses whose gradients add up in one optimizer step, so "
    "each micro-batch would get a sign of its own. With gradient accumulation, call backward on "
    "the plain losses, and flooding.reverse_gradients(mean_loss) once before the step. In "
    "Lightning, use floodingx_ext.lightning.FloodingCallback."
)


class AccumulationWatch:
    def __init__(self, model: torch.nn.Module):
        self._model, self._trail = model, Trail()
        self._calls = self._false_alarms = 0
        self._call, self._task = 0, -1  # of the last flooded backward pass

    def watch(self, flooded: Tensor) -> None:
        if flooded.requires_grad:
            self._calls += 1
            flooded.register_hook(functools.partial(self._before_backward, self._calls))

    def _before_backward(self, call: int, _: Tensor) -> None:
        task = private(torch._C, "_current_graph_task_id")()
        is_mistake = call != self._call and (task == self._task or self._has_piled_up())
        self._call, self._task = call, task
        self._trail.forget()
        if is_mistake:
            raise RuntimeError(_MESSAGE)
        parameters = [p for p in self._model.parameters() if p.requires_grad]
        after = functools.partial(self._after_backward, parameters, _grads_version(parameters))
        private(torch.autograd.Variable, "_execution_engine").queue_callback(after)

    def _after_backward(self, parameters: Sequence[Tensor], grads_version: int) -> None:
        if _grads_version(parameters) != grads_version:  # torch.autograd.grad leaves it alone
            self._trail.mark(parameters)

    def _has_piled_up(self) -> bool:
        if self._false_alarms >= _MOST_FALSE_ALARMS or not self._trail.looks_untouched():
            return False
        if self._trail.is_uncleared():
            return True
        self._false_alarms += 1
        return False


def _grads_version(parameters: Sequence[Tensor]) -> int:
    return sum(1 + p.grad._version for p in parameters if p.grad is not None)
