"""Keeps a probe away from the Hub's inference kernels, which need have no backward.

Transformers chooses a model's kernels anew in ``train()`` and ``eval()``, and ``from_pretrained``
returns a model with those for inference. A kernel is a ``forward`` in its layer's instance.
"""

import contextlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch.nn import Module

from floodingx_ext._utils import replaced

# What a choice of kernels writes. The second holds the kernel under a hook of Accelerate's.
_CHOICE = ("forward", "_old_forward", "_kernel_repo", "_kernels_mode")


@contextlib.contextmanager
def with_training_kernels(model: Module) -> Iterator[None]:
    """Hold the kernels of training. This calls ``train()``, so the caller restores the modes."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for layer in _layers_of(module):
                stack.callback(_put_back, vars(layer), _choice_in(vars(layer)))
        for owner in filter(_chooses_kernels, model.modules()):
            if _has_kernels(owner):  # or train() would fetch some, which fails offline
                owner.train()
            stack.enter_context(replaced(owner, _use_kernels=False))
        # What is still in evaluation mode got its kernels from a call that we cannot repeat.
        for module in (module for module in model.modules() if not module.training):
            for layer in _layers_of(module):
                if "_kernel_repo" in vars(layer) and isinstance(layer.forward, MethodType):
                    vars(layer).pop("forward", None)  # the layer's own code runs
        yield


def _chooses_kernels(module: Module) -> bool:
    """The class is asked first, since wrappers such as PEFT's answer for the model in them."""
    return hasattr(type(module), "use_kernels") and bool(module.use_kernels)


def _has_kernels(model: Module) -> bool:
    layers = (layer for module in model.modules() for layer in _layers_of(module))
    return any(hasattr(layer, "kernel_layer_name") and "forward" in vars(layer) for layer in layers)


def _layers_of(module: Module) -> list[Module]:
    """Functions that a kernel may replace, such as the rotary embedding, are hidden layers."""
    return [module, *vars(module).get("_kernel_funcs", {}).values()]


def _choice_in(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: attributes[name] for name in _CHOICE if name in attributes}


def _put_back(attributes: dict[str, Any], choice: dict[str, Any]) -> None:
    for name in _CHOICE:
        attributes.pop(name, None)
    attributes.update(choice)
