"""Watches the torch calls of one block: it taps the forward pass, and measures the backward."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from floodingx_ext._monitor import fsdp, swapped_layers
from floodingx_ext._monitor.backward import BackwardPass
from floodingx_ext._monitor.calls import ModuleCalls
from floodingx_ext._monitor.eager import eager
from floodingx_ext._monitor.forward import Forward
from floodingx_ext._monitor.graph import Subgraph, place_of
from floodingx_ext._monitor.indexing import INDEXED, Indexing
from floodingx_ext._monitor.measurement import Measurement
from floodingx_ext._monitor.private import is_transformed
from floodingx_ext._monitor.provenance import operands_of
from floodingx_ext._monitor.rows import Batch
from floodingx_ext._monitor.step import Step
from floodingx_ext._monitor.taps import TAPPED, Call, Taps, beneath_taps
from floodingx_ext._monitor.watched import Watched
from floodingx_ext._utils import require


@functools.cache
def _without_dispatch(function: Any) -> Any:
    """Return a copy of a function of torch that runs its body where it would hand over to a mode.

    A mode is off while it handles a call. With this copy it can turn itself on again, and so see
    the layers inside attention, and those that checkpointing runs again in the backward pass.
    """
    require(sys.modules[function.__module__], "has_torch_function")
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Watcher(TorchFunctionMode):
    """``step_for`` returns the step that a backward pass adds to, if any."""

    def __init__(
        self,
        watched: Watched,
        batch: Batch,
        labels: list[Tensor],
        step_for: Callable[[], Step | None],
        after_backward: Callable[[BackwardPass | None], None],
    ):
        self._watched = watched
        self._step_for, self._after_backward = step_for, after_backward
        self._forward = Forward(watched, batch)
        self._forward.note_batch(labels)
        self._taps, self._indexing = Taps(watched.names), Indexing(self._forward)
        self._calls = ModuleCalls(watched, self, self._note_call, self._after_module)
        self._next_node = self._after_unseen = 0
        self._measurement: Measurement | None = None
        self._is_in_backward = self._has_seen_backward = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if any(isinstance(m, Watcher) for m in torch.overrides._get_current_function_mode_stack()):
            raise RuntimeError(
                "Another monitor is measuring this step, and only one can. Let the monitors take "
                "turns, as in `with monitors[step % 2](labels[step % 2])`, or give one monitor "
                'joint labels, such as "news/positive".'
            )
        self._next_node = torch.autograd._get_sequence_nr()
        try:
            with eager(), self._calls.watched(), self, contextlib.ExitStack() as stack:
                stack.enter_context(fsdp.gathered_parameters_watched(self._watched))
                stack.callback(self._calls.show_mode_again)  # after an interrupt
                yield
        except BaseException:
            self._has_seen_backward = True  # so that the loop can take this step without us
            raise
        finally:  # the hooks tie this object into cycles, which would keep the tensors for a while
            del self._forward, self._indexing

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_in_backward:  # a checkpoint must save the same tensors when it runs again
            return self._call(func, args, kwargs)
        forward = self._forward
        if (first := torch.autograd._get_sequence_nr()) != self._next_node:
            forward.made_unseen.append(range(self._next_node, first))
            self._next_node = self._after_unseen = first
        if not torch.is_grad_enabled() and first == self._after_unseen:  # as inside a Function
            forward.note_operands(first - 1, operands_of(args, kwargs))
        result = self._call(func, args, kwargs)
        self._next_node = torch.autograd._get_sequence_nr()
        forward.provenance.follow(func, args, kwargs, result)
        if forward.gathers.picked:
            forward.gathers.follow(func, args, kwargs, result)
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if (tapping := TAPPED.get(func)) and torch.is_grad_enabled() and not is_transformed():
            return tapping(self._taps, func, *args, **kwargs)
        if (noting := INDEXED.get(func)) and not self._is_in_backward:
            return noting(self._indexing, func, *args, **kwargs)
        if handler := _HANDLERS.get(func):
            return handler(self, func, *args, **kwargs)
        return func(*args, **kwargs)

    def _note_call(self, inputs: list[Tensor], results: list[Tensor], is_whole: bool) -> None:
        with torch._C.DisableTorchFunction():
            self._forward.note_batch(inputs)
            for tensor in self._forward.note_results([] if is_transformed() else results, is_whole):
                place_of(tensor)[0].register_prehook(self._refuse_unseen_backward)

    def _after_module(self, module: torch.nn.Module, inputs: Any, result: Any) -> Any:
        if not swapped_layers.may_be_swapped(module) or is_transformed():
            return None
        if self not in torch.overrides._get_current_function_mode_stack():  # another thread's
            return None
        with torch._C.DisableTorchFunction():
            return swapped_layers.follow(module, inputs, result, self._taps, self._forward.rules)

    def _refuse_unseen_backward(self, *_: object) -> None:
        if not (self._calls.is_inside or self._has_seen_backward):
            raise RuntimeError(
                "The model ran inside the monitor's block, but its backward pass does not. Call "
                "loss.backward() inside the block too."
            )

    def _look_inside(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        with self:
            return _without_dispatch(call)(*args, **kwargs)

    def _register_hook(self, call: Call, tensor: Tensor, hook: Call) -> Any:
        handle = call(tensor, hook)
        if tensor.grad_fn is not None and tensor._backward_hooks and not fsdp.is_its_hook(hook):
            self._forward.hooked[place_of(tensor)] = tensor._backward_hooks
        return handle

    def _grad_fn(self, _: object, tensor: Tensor) -> Any:
        """Whoever asks for a node may put a hook on it, and must get the one that torch made."""
        self._forward.has_shown_nodes |= tensor.grad_fn is not None
        return beneath_taps(tensor.grad_fn)

    def _retain_grad(self, call: Call, tensor: Tensor) -> Any:
        self._forward.retaining += [] if tensor.is_leaf else [tensor]
        return call(tensor)

    def _grad(self, _: object, *args: Any, **kwargs: Any) -> Any:
        with self._measurement.paused() if self._measurement else contextlib.nullcontext():
            return self._differentiate(torch.autograd.grad, *args, **kwargs)

    def _differentiate(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        before = self._calls.is_inside, self._is_in_backward
        self._calls.is_inside = self._is_in_backward = True  # what runs again gives no outputs
        try:
            return self._look_inside(call, *args, **kwargs)
        finally:
            self._calls.is_inside, self._is_in_backward = before

    def _tensor_backward(self, _: object, loss: Tensor, gradient: Any, **options: Any) -> None:
        self._backward(_, [loss], [gradient], **options)

    def _backward(self, _: object, losses: Any, grad_tensors: Any, **options: Any) -> None:
        def run(**changed: Any) -> None:
            self._differentiate(torch.autograd.backward, losses, grad_tensors, **options | changed)

        if any(isinstance(loss, Tensor) and not loss.requires_grad for loss in losses):
            return run()  # for torch's own error
        if self._is_in_backward:
            self._refuse_inner_backward(losses)
            return run()
        own = BackwardPass(self._forward, losses, options)
        if not (own.plan.uses or own.plan.slow):
            with own.hidden_gradients_refused():
                return run()
        self._has_seen_backward = True
        if (step := self._step_for()) is None:
            run()
            return self._after_backward(None)
        step.loss_scale = self._taps.loss_scale
        is_listed = isinstance(grad_tensors, (list, tuple))
        seeds = grad_tensors if is_listed else [grad_tensors] * len(losses)
        self._measurement = Measurement(own, step, self._refuse_unseen_backward)
        try:
            self._measurement.run(
                seeds, run, functools.partial(self._differentiate, torch.autograd.grad)
            )
        finally:
            self._measurement = None
        self._after_backward(own)

    def _refuse_inner_backward(self, losses: Any) -> None:
        watched = self._watched
        if names := watched.among(Subgraph(place_of(loss)[0] for loss in losses).leaves()):
            raise ValueError(
                f"A hook or a Function calls backward for {watched.listed(names)} inside the "
                "loop's backward pass, where the monitor cannot tell the rows. Gradient caching "
                "does so, as in the cached losses of sentence-transformers: use the loss without "
                "its cache. For a checkpoint, use torch's with use_reentrant=False."
                f"{watched.advice_to_leave_out(names)}"
            )


_HANDLERS: dict[Any, Call] = {
    F.multi_head_attention_forward: Watcher._look_inside,
    Tensor.register_hook: Watcher._register_hook,
    Tensor.grad_fn.__get__: Watcher._grad_fn,  # type: ignore[union-attr]
    Tensor.retain_grad: Watcher._retain_grad,
    Tensor.backward: Watcher._tensor_backward,
    torch.autograd.backward: Watcher._backward,
    torch.autograd.grad: Watcher._grad,
}
