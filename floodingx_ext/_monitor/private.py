"""The private names of torch that the monitor uses. It checks them before it watches anything."""

import importlib
from typing import Any

import torch

from floodingx_ext._utils import require


def owners() -> list[tuple[Any, list[str]]]:
    """The ``_saved_`` attributes of nodes are not here: a rule that misses one gives no answer."""

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone()

    with torch.inference_mode(False), torch.enable_grad():
        sine = torch.ones((), device="cpu", requires_grad=True).sin()
        result = Identity.apply(sine)
    # Reading a record off a Function that saved nothing raises in torch 2.11, hence its class.
    return [
        (torch.Tensor, ["_version", "_base", "_backward_hooks", "_post_accumulate_grad_hooks"]),
        (torch, ["_grouped_mm"]),
        (torch.nn.Module(), ["_modules", "_parameters", "_buffers"]),
        (torch._C, ["DisableTorchFunction", "_DisableAutocast"]),
        (torch._C, ["_are_functorch_transforms_active", "_is_any_autocast_enabled"]),
        (torch.autograd, ["_get_sequence_nr"]),
        (torch.autograd.forward_ad, ["_current_level"]),
        (torch.overrides, ["_get_current_function_mode_stack"]),
        (torch.ops.aten.add_.Tensor, ["_schema"]),
        (importlib.import_module("torch.utils._python_dispatch"), ["TorchDispatchMode"]),
        (sine.grad_fn, ["_input_metadata", "_sequence_nr", "_raw_saved_self", "__call__"]),
        (getattr(sine.grad_fn, "_raw_saved_self", None), ["unpack_hook"]),
        (type(result.grad_fn), ["_forward_cls", "_raw_saved_tensors"]),
    ]


def require_private_names() -> None:
    for owner, names in owners():
        require(owner, *names)


def is_transformed() -> bool:
    """Return whether ``vmap``, ``torch.func.grad`` or forward mode is at work."""
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._are_functorch_transforms_active()
