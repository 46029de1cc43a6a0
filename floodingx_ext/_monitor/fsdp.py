"""FSDP2 puts gathered parameters in the sharded ones' place while a module runs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from floodingx_ext._accordance import is_sharded
from floodingx_ext._model import Trail
from floodingx_ext._monitor.watched import Watched


def sharded_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that ``fully_shard`` was called on, by their names."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None or not torch.distributed.is_initialized():
        return {}
    return {name: own for name, own in model.named_modules() if isinstance(own, package.FSDPModule)}


@contextlib.contextmanager
def gathered_parameters_watched(watched: Watched) -> Iterator[None]:
    def follow(prefix: str, module: nn.Module, _: object) -> None:
        with torch._C.DisableTorchFunction():
            for name, parameter in nn.Module.named_parameters(module, prefix):
                watched.adopt(name, parameter)

    with contextlib.ExitStack() as stack:
        for prefix, module in watched.sharded.items():  # these hooks run after FSDP's own
            stack.enter_context(module.register_forward_pre_hook(functools.partial(follow, prefix)))
        yield


def is_its_hook(hook: Callable[..., Any]) -> bool:
    """FSDP's hooks gather the weights again, and hand the gradient on as it is."""
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")


class Shards:
    """The parameters that the optimizer steps. A model hides them while it holds gathered ones."""

    def __init__(self) -> None:
        self._found: dict[str, Tensor] = {}

    def of(self, model: nn.Module) -> list[Tensor]:
        for name, parameter in model.named_parameters():
            if is_sharded(parameter) or not is_sharded(self._found.get(name)):
                self._found[name] = parameter
        return list(self._found.values())

    def watch(self, model: nn.Module, trail: Trail) -> Callable[[], bool]:
        """Return a function that says whether FSDP has held back the gradients since this call."""
        weights = self.of(model)

        @torch.no_grad()
        def state() -> object:
            found: list[Any] = [*weights, *(p.grad for p in self.of(model) if p.grad is not None)]
            versions = [(id(t), (t.to_local() if is_sharded(t) else t)._version) for t in found]
            return versions, trail.optimizer_steps

        before = state()
        return lambda: state() == before
