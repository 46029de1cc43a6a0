"""Adds a weighted sum of gradients to the parameters' ``.grad``, as a backward pass would."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import destination, dispatch, sums
from floodingx_ext._accordance.checks import check, check_storage
from floodingx_ext._accordance.forms import Gradients
from floodingx_ext._accordance.sharded import holds_shards, is_sharded
from floodingx_ext._accordance.slots import Slots
from floodingx_ext._utils import (
    Group,
    private,
    resolve_group,
    sum_numbers,
    sum_over_ranks,
    wrappers_of,
)


def add_on_all_ranks(
    gradients: Gradients, weights: Tensor, add_to: destination.Destination, process_group: Group
) -> None:
    known = destination.parameters_in(add_to)
    parameters = destination.parameters_for(gradients, add_to, known)
    ddp = next((m for m in wrappers_of(add_to) if isinstance(m, DistributedDataParallel)), None)
    group = resolve_group(process_group, ddp)
    if group is not None and any(map(is_sharded, parameters)):
        group = None  # FSDP has reduced its gradients already
    if group is not None and process_group is None:
        if ddp is None:
            raise ValueError(
                "Several processes are running, and add_to does not show whether they share these "
                "parameters. Pass the DistributedDataParallel module itself as add_to, or the "
                "process_group to average .grad over, or process_group=False to keep it local."
            )
        group = group if private(ddp, "require_backward_grad_sync") else None  # as in no_sync
    _add(gradients, weights, parameters)
    if group is not None:
        shared = destination.in_order(known) if ddp is None else private(ddp, "_module_parameters")
        _average(
            [parameter for parameter in dict.fromkeys(shared) if parameter.requires_grad], group
        )


@torch.no_grad()
def _average(parameters: list[Tensor], group: "dist.ProcessGroup") -> None:
    """As DDP does, this averages all of ``.grad``, which may hold earlier micro-batches."""
    is_sparse = any(p.grad is not None and p.grad.is_sparse for p in parameters)
    flags = [is_sparse, *(parameter.grad is not None for parameter in parameters)]
    sparse_ranks, *holders = sum_numbers(flags, group, parameters[0].device)
    if sparse_ranks:
        raise ValueError("add_to cannot average sparse gradients over processes. Pass dense ones.")
    grads = []
    for parameter, count in zip(parameters, holders, strict=True):
        if count and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
        if parameter.grad is not None:
            grads.append(parameter.grad.div_(dist.get_world_size(group)))
    sum_over_ranks(grads, group)


def _add(gradients: Gradients, weights: Tensor, given: list[Tensor]) -> None:
    if _add_by_kernel(gradients, weights, given):
        return
    parameters: list[Any] = destination.checked(gradients, given)
    stepped = [index for index, parameter in enumerate(parameters) if parameter is not None]
    for p in stepped:
        if (grad := parameters[p].grad) is not None:  # torch's add_ would write past its end
            name = f"add_to's .grad for {gradients.name(0, p)}"
            check_storage(grad.to_local() if is_sharded(grad) else grad, name)
    usual = []
    if not holds_shards(gradients):  # a few odd tensors must not cost a copy of all the others
        gradients = check(gradients)[0]
        usual = [p for p in stepped if _is_laid_out_as(gradients, p, parameters[p])]
    with torch.no_grad():
        # Every term is read before any .grad changes, since a term may be one.
        steps = _sums(gradients, weights, sorted(set(stepped).difference(usual)))
        own = [parameters[p] for p in usual]
        if usual and not _add_by_kernel(gradients.with_parameters(usual), weights, own):
            steps |= _sums(gradients, weights, usual)
        for index, step in steps.items():
            accumulate(parameters[index], step, parameters[index].grad_dtype)


def _add_by_kernel(gradients: Gradients, weights: Tensor, parameters: list[Tensor]) -> bool:
    done = dispatch.try_kernels(gradients, lambda ours: ours.add_to_grads(weights, parameters))
    return done is not None


def _sums(gradients: Gradients, weights: Tensor, indices: list[int]) -> dict[int, Tensor]:
    slots = Slots(indices, 1, gradients.parameters, gradients.stacked, gradients.keys)
    steps = sums.weighted_sums(gradients, weights, slots)
    return dict(zip(indices, map(sums.only_row, steps) if slots.stacked else steps, strict=True))


def accumulate(parameter: Tensor, step: Tensor, grad_dtype: torch.dtype | None) -> None:
    """``step`` is ours to keep."""
    if parameter.grad is None:
        step = step.to(grad_dtype or step.dtype)
        if not step.is_sparse and step.stride() != parameter.stride():  # as fused optimizers need
            step = torch.empty_like(parameter, dtype=step.dtype).copy_(step)
        parameter.grad = step
    elif parameter.grad.is_sparse:
        parameter.grad = step.to(parameter.grad.dtype) + parameter.grad
    else:  # given a sparse tensor, torch's add_ counts a view's offset twice
        parameter.grad.add_(step.to_dense() if step.is_sparse else step)


def _is_laid_out_as(checked: Gradients, index: int, parameter: Tensor) -> bool:
    return all(
        not entry.is_sparse
        and entry.dtype == parameter.dtype
        and entry.stride()[checked.stacked :] == parameter.stride()
        for entry in checked.column(index)
        if entry is not None
    )
