"""Chooses the back end: the kernels if they can read the input as it is, else after a check."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._accordance import extension
from floodingx_ext._accordance.aliases import find_aliased, refuse_aliased
from floodingx_ext._accordance.backend import Backend, TrackerSums
from floodingx_ext._accordance.checks import check
from floodingx_ext._accordance.forms import Gradients
from floodingx_ext._accordance.kernels import DeclinedError, Kernels, why_no_kernel
from floodingx_ext._accordance.layout import for_kernels
from floodingx_ext._accordance.parts import InParts, on_host
from floodingx_ext._accordance.plain import Plain
from floodingx_ext._accordance.sharded import Sharded, holds_shards
from floodingx_ext._accordance.slots import flattened
from floodingx_ext._utils import warn_caller


def matrix(
    gradients: Gradients, normalised: bool, per_parameter: bool, *, allows_aliases: bool = False
) -> Tensor:
    values = _run(
        gradients,
        lambda backend: backend.matrix(normalised=normalised, per_parameter=per_parameter),
        allows_aliases,
    )
    count = gradients.size
    return values.view(-1, count, count) if per_parameter else values.view(count, count)


def accordance(gradients: Gradients, classes: list[int], batches: list[int]) -> Tensor:
    return _run(gradients, lambda backend: backend.accordance(classes, batches)).squeeze()


def _run(
    gradients: Gradients, operation: Callable[[Backend], Tensor], allows_aliases: bool = False
) -> Tensor:
    kernels = Kernels(gradients)
    result: Tensor | None = _attempt(kernels, operation)
    if result is not None:
        aliased, history = kernels.aliased, kernels.has_history
    else:
        is_sharded = holds_shards(gradients)
        result = operation(Sharded(gradients, _local) if is_sharded else _local(gradients))
        aliased = find_aliased(gradients)  # as given: mending may have copied them
        history = any(map(has_history, flattened(gradients)[0]))
    if not allows_aliases:
        refuse_aliased(aliased)
    if history:
        refuse_history()
    return result


def one_sum(gradients: Gradients, weights: Tensor) -> list[Tensor | None] | None:
    """Return None unless the kernels can read the input as it is."""
    kernels = Kernels(gradients)
    entries: list[Tensor | None] | None = _attempt(kernels, lambda k: k.new_sums(weights, None))
    if entries is not None and (kernels.has_history or has_history(weights)):
        refuse_history()
    return entries


def try_kernels(gradients: Gradients, operation: Callable[[Kernels], Any]) -> Any:
    """Return None unless the kernels can read the input as it is."""
    return _attempt(Kernels(gradients), operation)


def _attempt(kernels: Kernels, operation: Callable[[Kernels], Any]) -> Any:
    try:
        return operation(kernels) if extension.KERNELS_ENABLED else None
    except DeclinedError:
        return None


def accumulate(
    checked: Gradients,
    device: torch.device,
    classes: list[int],
    targets: TrackerSums,
) -> Tensor:
    """``device`` is that of the sums, which for gradients on MPS is the CPU."""
    local = on_host(checked) if device.type == "cpu" else checked
    return _for_checked(local, device, like=targets.sums[0]).accumulate(classes, targets)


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
    return Kernels(for_kernels(checked, like)) if has_kernel(device) else Plain(checked, device)


def has_kernel(device: torch.device) -> bool:
    """Warns, once, if it has none."""
    if (cause := why_no_kernel(device)) and extension.KERNELS_ENABLED:
        _warn_of_plain_path(device.type, cause)
    return not cause


def has_history(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad and not tensor.is_leaf


def refuse_history() -> None:
    if torch.is_grad_enabled():
        raise ValueError(
            "The input has autograd history, but the result would have none, so a loss that uses "
            "it would learn nothing from it. Pass differentiable=True to train on it, or call "
            "under torch.no_grad() to only measure."
        )


@functools.cache
def _warn_of_plain_path(device_type: str, cause: str) -> None:
    warn_caller(
        f"floodingx_ext uses plain torch for these {device_type} tensors, which gives the same "
        f"results more slowly, because {cause}.",
    )
