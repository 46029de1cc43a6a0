"""Adds a weighted sum of gradients to the parameters' ``.grad``, as a backward pass would."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import sums
from floodingx_ext._accordance.checks import check
from floodingx_ext._accordance.forms import Gradients, describe_type
from floodingx_ext._accordance.sharded import holds_shards, is_sharded
from floodingx_ext._accordance.slots import Slots

Destination: TypeAlias = (
    torch.nn.Module
    | Tensor
    | Iterable[Tensor]
    | Iterable[tuple[str, Tensor]]
    | Mapping[Any, Tensor]
)


def parameters_for(gradients: Gradients, add_to: Destination) -> list[Tensor | None]:
    """Return the parameter of each entry; None where it is frozen or all gradients are None."""
    keys = [0] if gradients.keys is None else gradients.keys
    known = _by_key(add_to)
    if gradients.keys is None or isinstance(keys, range):
        found = _by_position(list(known.values()), len(keys))
    else:
        if isinstance(add_to, torch.nn.Module):  # a tied parameter answers to each of its names
            inner = add_to.module if isinstance(add_to, DistributedDataParallel) else add_to
            for module in dict.fromkeys([inner, add_to]):
                known.update(module.named_parameters(remove_duplicate=False))
        if list(keys) == list(range(len(keys))) and 0 not in known:
            known = dict(enumerate(_by_position(list(known.values()), len(keys))))
        if missing := [key for key in keys if key not in known]:
            raise ValueError(
                f"grads has the parameter {missing[0]!r}, but add_to does not. Pass the module "
                "that the gradients belong to, or a dict with their keys."
            )
        found = [known[key] for key in keys]
    if not any(parameter.requires_grad for parameter in found):
        raise ValueError("add_to holds no tensor that requires a gradient, among those of grads.")
    return [_checked(gradients, index, parameter) for index, parameter in enumerate(found)]


def _by_key(add_to: Any) -> dict[Any, Tensor]:
    if isinstance(add_to, torch.nn.Module):
        return dict(add_to.named_parameters())
    if not isinstance(add_to, (Tensor, Iterable)) or isinstance(add_to, (str, set)):
        raise TypeError(
            "add_to must be a module, or its parameters in a sequence or dict, "
            f"not {type(add_to).__name__}."
        )
    if isinstance(add_to, Mapping):
        known = dict(add_to)
    else:
        items = enumerate([add_to] if isinstance(add_to, Tensor) else add_to)
        known = dict([p if isinstance(p, tuple) and len(p) == 2 else (i, p) for i, p in items])
    for key, parameter in known.items():
        if not isinstance(parameter, Tensor):
            raise TypeError(f"add_to[{key!r}] is {describe_type(parameter)}, not a tensor.")
    return known


def _by_position(parameters: list[Tensor], count: int) -> list[Tensor]:
    if len(parameters) == count:
        return parameters
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if len(trainable) != count:
        raise ValueError(
            f"add_to has {len(parameters)} parameters, {len(trainable)} of them trainable, but "
            f"each gradient has {count}. Pass the parameters that the gradients were taken for. "
            "An iterator such as model.parameters() can be used only once."
        )
    return trainable


def _checked(gradients: Gradients, index: int, parameter: Tensor) -> Tensor | None:
    entry = sums.first_of(gradients.column(index))
    if entry is None or not parameter.requires_grad:
        return None
    if isinstance(entry, Tensor) and not entry.is_nested:  # else `check` names the fault
        shape, fault = entry.shape[1:] if gradients.stacked else entry.shape, ""
        if shape != parameter.shape:
            fault = f"has shape {tuple(parameter.shape)}, not {tuple(shape)}"
        elif entry.device != parameter.device:
            fault = f"is on {parameter.device}, not on {entry.device}"
        elif not parameter.is_leaf:
            fault = "is no leaf of autograd, and so has no .grad"
        elif type(entry) is not Tensor and is_sharded(entry) and not is_sharded(parameter):
            fault = "is not sharded as its gradient is"
        if fault:
            raise ValueError(f"add_to's parameter for {gradients.name(0, index)} {fault}.")
    return parameter


@torch.no_grad()
def add_weighted_sum(gradients: Gradients, weights: Tensor, parameters: list[Any]) -> None:
    left = [index for index, parameter in enumerate(parameters) if parameter is not None]
    if _add_by_kernel(gradients, weights, parameters):
        return
    if not holds_shards(gradients):  # a few odd tensors must not cost a copy of all the others
        gradients = check(gradients)[0]
        usual = [p for p in left if _is_laid_out_as(gradients, p, parameters[p])]
        own = [parameters[p] for p in usual]
        if usual and _add_by_kernel(gradients.with_parameters(usual), weights, own):
            left = sorted(set(left).difference(usual))
    slots = Slots(left, 1, gradients.parameters, gradients.stacked, gradients.keys)
    for index, step in zip(left, sums.weighted_sums(gradients, weights, slots), strict=True):
        accumulate(parameters[index], sums.only_row(step) if gradients.stacked else step)


def accumulate(parameter: Tensor, step: Tensor) -> None:
    """``step`` is ours to keep."""
    if parameter.grad is not None:
        if parameter.grad.is_sparse:
            parameter.grad = step.to(parameter.grad.dtype) + parameter.grad
        else:
            parameter.grad.add_(step.to(parameter.grad.dtype) if step.is_sparse else step)
        return
    step = step.to(_grad_dtype(parameter) or step.dtype)
    if not step.is_sparse and step.stride() != parameter.stride():  # fused optimizers rely on it
        step = torch.empty_like(parameter, dtype=step.dtype).copy_(step)
    parameter.grad = step


def _grad_dtype(parameter: Tensor) -> torch.dtype | None:
    return parameter.dtype if torch.compiler.is_compiling() else parameter.grad_dtype


def _is_laid_out_as(checked: Gradients, index: int, parameter: Tensor) -> bool:
    return all(
        not entry.is_sparse
        and entry.dtype == parameter.dtype
        and entry.stride()[checked.stacked :] == parameter.stride()
        for entry in checked.column(index)
        if entry is not None
    )


def _add_by_kernel(gradients: Gradients, weights: Tensor, parameters: list[Any]) -> bool:
    stepped = [parameter for parameter in parameters if parameter is not None]
    held = [grad for parameter in stepped if (grad := parameter.grad) is not None]
    if len({*map(id, stepped), *map(id, held)}) < len(stepped) + len(held):
        return False  # two threads would write one tensor

    def target(parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        if (grad := parameter.grad) is not None:
            return grad
        return (torch.zeros_like if held else torch.empty_like)(
            parameter, dtype=parameter.grad_dtype
        )

    targets = tuple(map(target, parameters))
    if not sums.write(gradients, weights, (targets,), adds=bool(held)):
        return False
    torch.autograd.graph.increment_version(held)
    if len(held) < len(stepped):
        for parameter, grad in zip(parameters, targets, strict=True):
            if parameter is not None:
                parameter.grad = grad
    return True
