"""Follows the calls of modules, to find the model's outputs: what its outermost calls return."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from floodingx_ext._monitor.watched import Watched

_WITH_A_FUSED_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class ModuleCalls:
    """Reports the inputs and results of the model, and of parts that are called on their own.

    The hooks are global, so that a copy or a pickle of the model holds none of them.
    ``after_each`` is a forward hook for every module.
    """

    def __init__(
        self,
        watched: Watched,
        mode: TorchFunctionMode,
        report: Callable[[list[Tensor], list[Tensor], bool], None],
        after_each: Callable[[nn.Module, Any, Any], Any],
    ):
        self._model, self._parts = watched.model, watched.contents.modules
        self._mode, self._report, self._after_each = mode, report, after_each
        self._thread = threading.get_ident()
        self._handles = contextlib.ExitStack()
        self._hidden: nn.Module | None = None
        self.is_inside = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with self._handles as handles:
            handles.enter_context(register_module_forward_pre_hook(self._enter))
            handles.enter_context(register_module_forward_hook(self._leave, always_call=True))
            yield

    def show_mode_again(self) -> None:
        if self._hidden is not None:
            self._hidden = None
            self._mode.__enter__()

    def _enter(self, module: nn.Module, _: object) -> None:
        if isinstance(module, _WITH_A_FUSED_PATH) and self._hide_mode_from(module):
            return
        if self.is_inside or threading.get_ident() != self._thread:
            return
        takes_hooks = not isinstance(module, torch.jit.ScriptModule)
        if id(module) in self._parts and takes_hooks:
            self._begin_outermost(module)

    def _leave(self, module: nn.Module, inputs: Any, result: Any) -> Any:
        if module is self._hidden:
            self.show_mode_again()
        return self._after_each(module, inputs, result)

    def _hide_mode_from(self, module: nn.Module) -> bool:
        """Any mode turns off the fused path of a frozen transformer, which gives other values."""
        if self._hidden is not None or module.training:
            return False
        first = module.layers[0] if isinstance(module, nn.TransformerEncoder) else module
        if torch.overrides._get_current_function_mode_stack() != [self._mode]:
            return False
        if torch.is_grad_enabled() and any(p.requires_grad for p in first.parameters()):
            return False
        self._hidden = module
        self._mode.__exit__(None, None, None)
        return not any(p.requires_grad for p in module.parameters())

    def _begin_outermost(self, module: nn.Module) -> None:
        self.is_inside = True
        depth = 0

        def deeper(*_: object) -> None:  # a module may call itself
            nonlocal depth
            depth += 1

        def leave(_: object, *inputs_and_result: object) -> None:
            nonlocal depth
            depth -= 1
            if depth < 0:
                self.is_inside = False
                handles.close()
                *inputs, result = inputs_and_result
                self._report(tensors_in(inputs), tensors_in(result), module is self._model)

        # These follow the module's own hooks, which may replace its result.
        handles = self._handles.enter_context(contextlib.ExitStack())
        handles.enter_context(module.register_forward_pre_hook(deeper))
        handles.enter_context(
            module.register_forward_hook(leave, with_kwargs=True, always_call=True)
        )


def tensors_in(value: Any) -> list[Tensor]:
    found, seen, pending = [], {}, [value]
    while pending:
        if isinstance(value := pending.pop(), Tensor):
            found.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            pending += reversed(_items_of(value))
    return found


def _items_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (list, tuple)):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    is_record = hasattr(value, "__dict__") and not callable(value)  # such as a distribution
    return list(vars(value).values()) if is_record else []
