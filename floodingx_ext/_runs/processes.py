"""The processes of a run: one, or those that torchrun started."""

import atexit
import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from floodingx_ext._utils import resolve_group, sum_numbers, sum_over_ranks

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def seed(self, seed: int) -> None:
        """Unlike ``torch.manual_seed``, leave the generators of other devices alone."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def share(self, rows: list[int]) -> list[int]:
        return rows[self.rank :: self.size]

    def total(self, *numbers: float) -> list[float]:
        group = resolve_group(None)
        return list(numbers) if group is None else sum_numbers(numbers, group, self.device)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        if self.size > 1:
            sum_over_ranks(tensors, dist.group.WORLD)  # type: ignore[arg-type]

    def add_up_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Not DDP: methods make several passes a step, and a short batch leaves a rank no rows."""
        if self.size == 1:
            return
        uses = self.total(*(parameter.grad is not None for parameter in parameters))
        for parameter in itertools.compress(parameters, uses):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.add_up([parameter.grad for parameter in parameters if parameter.grad is not None])

    def from_rank_zero(self, make: Callable[[], T]) -> T:
        box: list[Any] = [make() if self.is_rank_zero else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        value: T = box[0]
        return value


def joined_processes(device_name: str | None) -> Processes:
    device = choose_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Processes(device)  # PartialState is global, and would bind the caller's Accelerator
    if not dist.is_initialized():
        from accelerate import PartialState

        atexit.register(PartialState(cpu=device.type == "cpu").destroy_process_group)
    return Processes(device, dist.get_rank(), dist.get_world_size())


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
