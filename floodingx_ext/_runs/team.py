"""The processes of a run: one, or those that torchrun started."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from floodingx_ext._utils import resolve_group, sum_numbers, sum_over_ranks

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, rows: list[int]) -> list[int]:
        return rows[self.rank :: self.size]

    def total(self, *numbers: float) -> list[float]:
        group = resolve_group(None)
        return list(numbers) if group is None else sum_numbers(numbers, group, self.device)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        if (group := resolve_group(None)) is not None:
            sum_over_ranks(tensors, group)

    def add_up_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Not DDP: methods make several passes a step, and a short batch leaves a rank no rows."""
        if self.size == 1:
            return
        uses = self.total(*(parameter.grad is not None for parameter in parameters))
        grads = []
        for parameter, use in zip(parameters, uses, strict=True):
            if use:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                grads.append(parameter.grad)
        self.add_up(grads)

    def from_rank_zero(self, make: Callable[[], T]) -> T:
        box: list[Any] = [make() if self.is_rank_zero else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        value: T = box[0]
        return value


@contextlib.contextmanager
def join_team(device_name: str | None) -> Iterator[Team]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device)
        return
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo" if device.type == "cpu" else None)
            stack.callback(dist.destroy_process_group)
        yield Team(device, dist.get_rank(), dist.get_world_size())


@contextlib.contextmanager
def cpu_as_default_device() -> Iterator[None]:
    """A job puts each tensor where it belongs, as do transformers and TextAttack, from the CPU."""
    is_default = torch.get_default_device().type == "cpu"
    with contextlib.nullcontext() if is_default else torch.device("cpu"):
        yield


def choose_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError:
        raise ValueError(f"--device is {name!r}, not a device such as cpu or cuda:0.") from None
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    )
    if index >= count:
        raise ValueError(
            f"This process needs {device.type}:{index}, but torch finds {count} {device.type} "
            "device(s). See --device."
        )
    return torch.device(device.type, index)
