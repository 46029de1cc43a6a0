"""Refuses a loop that floods each micro-batch, where it should flood each optimizer step.

Calls prove nothing: validation and line searches make many between two steps. The mistake shows
when a backward pass is about to add to a gradient that already has its sign.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle

from floodingx_ext._model import Trail, parameters_of
from floodingx_ext._utils import private

_MOST_FALSE_ALARMS = 3  # each waits for the device
_MESSAGE = (
    "{} was called for several losses whose gradients add up in one optimizer step, so "
    "each micro-batch would get a sign of its own. With gradient accumulation, call backward on "
    "the plain losses, and flooding.reverse_gradients(mean_loss) once before the step. In "
    "Lightning, use floodingx_ext.lightning.FloodingCallback."
)


class _Watch(Trail):
    _false_alarms = 0

    def _has_piled_up(self) -> bool:
        if self._false_alarms >= _MOST_FALSE_ALARMS or not self.looks_untouched():
            return False
        if self.is_uncleared():
            return True
        self._false_alarms += 1
        return False


class LossWatch(_Watch):
    """Follows the losses that ``flooding(loss)`` returns into their backward passes."""

    _calls = 0
    _call, _task = 0, -1  # of the last flooded backward pass

    def watch(self, flooded: Tensor, model: torch.nn.Module) -> None:
        if flooded.requires_grad:
            self._calls += 1
            flooded.register_hook(functools.partial(self._before_backward, self._calls, model))

    def _before_backward(self, call: int, model: torch.nn.Module, _: Tensor) -> None:
        task = private(torch._C, "_current_graph_task_id")()
        is_mistake = call != self._call and (task == self._task or self._has_piled_up())
        self._call, self._task = call, task
        self.forget()
        if is_mistake:
            raise RuntimeError(_MESSAGE.format("flooding(loss)"))
        parameters = [p for p in model.parameters() if p.requires_grad]
        _if_pass_accumulates(parameters, lambda: self.mark(parameters))


class GradientWatch(_Watch):
    """Follows the gradients that ``reverse_gradients`` has given a sign, until they are used."""

    _hooks: RemovableHandle | None = None
    _signed: Sequence[Tensor] = ()
    _has_grown = False

    def watch(self, parameters: Sequence[Tensor]) -> None:
        self.mark(parameters)
        self._signed = parameters
        self._hooks = register_multi_grad_hook(parameters, self._before_backward, mode="any")

    def check_step_is_new(self) -> None:
        is_mistake = self._has_grown and self.looks_untouched()
        self.forget()
        if is_mistake:
            raise RuntimeError(_MESSAGE.format("reverse_gradients"))

    def forget(self) -> None:
        super().forget()
        if self._hooks:
            self._hooks.remove()
        self._hooks, self._signed, self._has_grown = None, (), False

    def _before_backward(self, _: object) -> None:
        if self._has_piled_up():  # no mistake yet: a penalty may be added after the sign
            _if_pass_accumulates(self._signed, lambda: setattr(self, "_has_grown", True))
        else:
            super().forget()  # the hooks stay, since autograd is going through them

    def _end_step(self, optimizer: torch.optim.Optimizer) -> None:
        signed = set(map(id, self._signed))
        self.forget()
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None and id(parameter) not in signed:
                raise RuntimeError(
                    f"The optimizer has stepped a parameter of shape {tuple(parameter.shape)} that "
                    "reverse_gradients cannot see, so it would descend while the model climbs. If "
                    "it belongs to the loss, give Flooding a module that holds it too, such as "
                    "torch.nn.ModuleList([model, criterion]). If not, give it its own optimizer."
                )


def _if_pass_accumulates(parameters: Sequence[Tensor], action: Callable[[], None]) -> None:
    """Act at the end of the running backward pass, unless it leaves ``.grad`` alone."""
    before = _grads_version(parameters)

    def after() -> None:
        if _grads_version(parameters) != before:
            action()

    private(torch.autograd.Variable, "_execution_engine").queue_callback(after)


def _grads_version(parameters: Sequence[Tensor]) -> int:
    return sum(1 + p.grad._version for p in parameters if p.grad is not None)
