"""Chooses the back end: the kernels if they can read the input as it is, else after a check."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from floodingx_ext._accordance import extension
from floodingx_ext._accordance.backend import Account, Backend
from floodingx_ext._accordance.checks import check
from floodingx_ext._accordance.forms import Gradients
from floodingx_ext._accordance.kernels import Aliased, DeclinedError, Kernels, why_no_kernel
from floodingx_ext._accordance.layout import for_kernels
from floodingx_ext._accordance.parts import InParts, on_host
from floodingx_ext._accordance.plain import Plain
from floodingx_ext._accordance.sharded import Sharded, holds_shards
from floodingx_ext._utils import warn_caller


def run(gradients: Gradients, operation: Callable[[Backend], Tensor]) -> Tensor:
    if (result := try_kernels(gradients, operation)) is None:
        is_sharded = holds_shards(gradients)
        result = operation(Sharded(gradients, _local) if is_sharded else _local(gradients))
        _warn_if_aliased(_find_aliased(gradients))  # by identity: mending may have copied them
    return result


def try_kernels(gradients: Gradients, operation: Callable[[Kernels], Tensor]) -> Tensor | None:
    """Return None unless the kernels can read the input as it is."""
    if not extension.KERNELS_ENABLED:
        return None
    try:
        result = operation(kernels := Kernels(gradients))
    except DeclinedError:
        return None
    _warn_if_aliased(kernels.aliased)
    return result


def accumulate(
    given: Gradients, checked: Gradients, device: torch.device, classes: list[int], account: Account
) -> Tensor:
    """``device`` is that of the sums, which for gradients on MPS is the CPU."""
    _warn_if_aliased(_find_aliased(given))
    local = on_host(checked) if device.type == "cpu" else checked
    return _for_checked(local, device, like=account.sums[0]).accumulate(classes, account)


def _local(gradients: Gradients) -> Backend:
    checked, devices = check(gradients)
    if len(set(devices)) > 1 or devices[0].type == "mps":
        return InParts(checked, devices, _for_part)
    return _for_checked(checked, devices[0])


def _for_part(part: Gradients, device: torch.device) -> Backend:
    """The kernels refuse a gradient that is all None, but in one part it may well be."""
    if not part.stacked and any(all(entry is None for entry in row) for row in part.entries):
        return Plain(part, device)
    return _for_checked(part, device)


def _for_checked(
    checked: Gradients, device: torch.device, like: Sequence[Tensor | None] | None = None
) -> Kernels | Plain:
    if not (cause := why_no_kernel(device)):
        return Kernels(for_kernels(checked, like))
    if extension.KERNELS_ENABLED:
        _warn_of_plain_path(device.type, cause)
    return Plain(checked, device)


def _find_aliased(gradients: Gradients) -> Aliased:
    seen: dict[tuple[int, ...], int] = {}
    for index, gradient in enumerate(() if gradients.stacked else gradients.entries):
        if (first := seen.setdefault(tuple(map(id, gradient)), index)) != index:
            return first, index
    return None


def _warn_if_aliased(aliased: Aliased) -> None:
    if aliased:
        warn_caller(
            f"grads[{aliased[0]}] and grads[{aliased[1]}] are the same tensors, so their cosine "
            "says nothing. After zero_grad(set_to_none=False), backward reuses each .grad: "
            "clone it, or use torch.autograd.grad.",
        )


@functools.cache
def _warn_of_plain_path(device_type: str, cause: str) -> None:
    warn_caller(
        f"floodingx_ext uses plain torch for these {device_type} tensors, which gives the same "
        f"results more slowly, because {cause}.",
    )
