"""Borrows a training run's model, loader and random state, and leaves them as they were."""

import contextlib
import copy
import functools
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from floodingx_ext._model.hub_kernels import with_training_kernels
from floodingx_ext._utils import ddp_without_collectives, private, replaced, require

_ROWS_WORTH_SPARSE = 2048


def borrowed(batches: Iterable[Any]) -> Iterator[Any]:
    """Iterate over a copy of a loader: one with persistent workers has a single iterator."""
    if hasattr(batches, "base_dataloader"):  # Accelerate's, which tracks where its epoch stands
        from accelerate.utils import send_to_device

        device = getattr(batches, "device", None) or batches.state.device  # type: ignore[attr-defined]
        return (send_to_device(batch, device) for batch in borrowed(batches.base_dataloader))
    if isinstance(batches, DataLoader):
        batches = _with_own_randomness(batches)
        require(batches, "_iterator", "persistent_workers")
        vars(batches).update(_iterator=None, persistent_workers=False)
    return iter(batches)


def _with_own_randomness(owner: Any) -> Any:
    clone = copy.copy(owner)
    for name, value in getattr(owner, "__dict__", {}).items():
        is_numpy_generator = type(value).__module__.startswith("numpy.random")
        if isinstance(value, (torch.Generator, random.Random)) or is_numpy_generator:
            vars(clone)[name] = copy.deepcopy(value)
        elif name in ("sampler", "batch_sampler") and not isinstance(value, Iterator):
            vars(clone)[name] = _with_own_randomness(value)
    return clone


@contextlib.contextmanager
def random_state_kept(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Put back the generators of torch, Python and NumPy, from which data loaders draw."""
    devices = {p.device for p in parameters if p.device.type not in ("cpu", "meta")}
    device_type = next((device.type for device in devices), "cuda")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=device_type))
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        yield


@contextlib.contextmanager
def with_eager_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or every class's shape would be compiled anew
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def buffers_kept(model: torch.nn.Module) -> Iterator[None]:
    """Put back the buffers and other attributes that a forward pass changes or assigns anew."""
    tables = [table for m in model.modules() for table in (vars(m), private(m, "_buffers"))]
    copies = [dict(table) for table in tables]
    tensors = {id(value): value for table in tables for value in table.values()}
    saved = [(tensor, tensor.clone()) for tensor in tensors.values() if _can_change(tensor)]
    try:
        yield
    finally:
        for table, entries in zip(tables, copies, strict=True):
            table.update(entries)
        for tensor, values in saved:
            tensor.data.copy_(values)  # not a new version, which would void a graph of the caller's


def _can_change(value: object) -> bool:
    """Return whether a pass could write to this in place, which it cannot if it is expanded."""
    if not isinstance(value, Tensor) or value.requires_grad or value.is_inference():
        return False
    return value.layout == torch.strided and not value.is_nested and 0 not in value.stride()


@contextlib.contextmanager
def ready_to_probe(model: torch.nn.Module, watched: Iterable[Tensor]) -> Iterator[None]:
    """Turn dropout off and gradients on, and keep the passes as small as those of training."""
    with contextlib.ExitStack() as stack:

        def set_for_now(owner: object, name: str, value: object) -> None:
            stack.enter_context(replaced(owner, **{name: value}))

        stack.enter_context(random_state_kept(model.parameters()))
        stack.enter_context(ddp_without_collectives())
        stack.enter_context(_in_eval_mode(model))
        stack.enter_context(with_eager_gradients())
        watched_ids = set(map(id, watched))
        for module in model.modules():
            if isinstance(module, torch.nn.RNNBase):  # cuDNN has no backward for it in eval mode
                set_for_now(torch.backends.cudnn, "enabled", False)
            if _is_large_table(module) and id(module.weight) in watched_ids:
                set_for_now(module, "sparse", True)  # a few rows use little of the table
            if _checkpoints(module):  # transformers does so in training mode only
                set_for_now(module, "training", True)
                function = functools.partial(_checkpoint_without_dropout, module)
                set_for_now(module, "_gradient_checkpointing_func", function)
            if getattr(getattr(module, "config", None), "use_cache", False):
                set_for_now(module.config, "use_cache", False)  # a recomputed layer would add to it
        yield


def _checkpoint_without_dropout(layer: torch.nn.Module, forward: Any, *inputs: Any) -> Any:
    def in_eval_mode(*inputs: Any) -> Any:
        layer.training = False
        try:
            return forward(*inputs)
        finally:
            layer.training = True

    return checkpoint(in_eval_mode, *inputs, use_reentrant=False)  # as autograd.grad requires


def _is_large_table(module: torch.nn.Module) -> bool:
    return (
        isinstance(module, torch.nn.Embedding)
        and module.num_embeddings >= _ROWS_WORTH_SPARSE
        and module.weight.device.type in ("cpu", "cuda")
        and not (module.scale_grad_by_freq or getattr(module.weight, "_backward_hooks", True))
    )


def _checkpoints(module: torch.nn.Module) -> bool:
    is_layer = any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)
    return is_layer and bool(module.gradient_checkpointing)


@contextlib.contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(with_training_kernels(model))
            model.eval()
            yield
        finally:
            for module, training in modes:  # parents first, so that each child has the last word
                if module.training != training:
                    module.train(training)
