"""The operations as torch.library operators, which torch.compile keeps whole in its graph.

This module is imported when the first call is traced, so eager code never pays for it. Each
operator takes the tensors and the fields of their Slots.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._accordance import derivatives, dispatch, plain, sums
from floodingx_ext._accordance.slots import Slots
from floodingx_ext._utils import float64_device


def _slots(places: list[int], size: int, parameters: int, stacked: bool) -> Slots:
    return Slots(places, size, parameters, stacked, range(parameters))


def fields(slots: Slots) -> tuple[list[int], int, int, bool]:
    return slots.places, slots.size, slots.parameters, slots.stacked


@torch.library.custom_op("floodingx_ext::gram", mutates_args=())
def gram(
    tensors: list[Tensor],
    places: list[int],
    size: int,
    parameters: int,
    stacked: bool,
    per_parameter: bool,
) -> Tensor:
    with torch.no_grad():
        gradients = _slots(places, size, parameters, stacked).filled(tensors)
        return dispatch.matrix(gradients, False, per_parameter).clone()


@torch.library.custom_op("floodingx_ext::cosine_matrix", mutates_args=())
def cosine_matrix(
    tensors: list[Tensor],
    places: list[int],
    size: int,
    parameters: int,
    stacked: bool,
    per_parameter: bool,
) -> Tensor:
    with torch.no_grad():
        gradients = _slots(places, size, parameters, stacked).filled(tensors)
        return dispatch.matrix(gradients, True, per_parameter)


@torch.library.custom_op("floodingx_ext::accordance", mutates_args=())
def accordance(
    tensors: list[Tensor],
    places: list[int],
    size: int,
    parameters: int,
    stacked: bool,
    classes: list[int],
    batches: list[int],
) -> Tensor:
    with torch.no_grad():
        gradients = _slots(places, size, parameters, stacked).filled(tensors)
        return dispatch.accordance(gradients, classes, batches)


@torch.library.custom_op("floodingx_ext::combine", mutates_args=())
def combine(
    tensors: list[Tensor],
    places: list[int],
    size: int,
    parameters: int,
    stacked: bool,
    weights: Tensor,
    wanted: list[int],
) -> list[Tensor]:
    with torch.no_grad():
        gradients = _slots(places, size, parameters, stacked).filled(tensors)
        outputs = _slots(wanted, len(weights), parameters, stacked)
        return sums.weighted_sums(gradients, weights, outputs)


def _matrix_shape(places: Any, size: int, parameters: int, stacked: Any, each: bool) -> list[int]:
    return [parameters, size, size] if each else [size, size]


def _new_cosines(tensors: list[Tensor], shape: list[int]) -> Tensor:
    dtype = torch.float64 if plain.has_float64([tensors]) else torch.float32
    return tensors[0].new_empty(shape, dtype=dtype)


@gram.register_fake
def _(tensors: list[Tensor], *options: Any) -> Tensor:
    device = float64_device(tensors[0].device)
    return torch.empty(_matrix_shape(*options), dtype=torch.float64, device=device)


cosine_matrix.register_fake(lambda tensors, *rest: _new_cosines(tensors, _matrix_shape(*rest)))
accordance.register_fake(lambda tensors, *_: _new_cosines(tensors, []))


@combine.register_fake
def _(tensors: list[Tensor], *options: Any) -> list[Tensor]:
    *given, weights, wanted = options
    outputs = _slots(wanted, weights.size(0), *given[2:])
    return sums.new_sums(_slots(*given).filled(tensors), outputs)


_TRACED = derivatives.Operations(
    lambda tensors, slots, per_parameter: gram(list(tensors), *fields(slots), per_parameter),
    lambda tensors, slots, weights, wanted: combine(
        list(tensors), *fields(slots), weights, wanted.places
    ),
)


# Not register_autograd, whose function torch.func.grad refuses. The compiler takes these two whole,
# and traces through our own autograd functions down to the operators.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def gram_with_history(tensors: list[Tensor], *options: Any) -> Tensor:
    *given, per_parameter = options
    return _TRACED.gram(tensors, _slots(*given), per_parameter)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def combine_with_history(tensors: list[Tensor], *options: Any) -> list[Tensor]:
    *given, weights, wanted = options
    outputs = _slots(wanted, weights.size(0), *given[2:])
    return list(_TRACED.combine(tensors, _slots(*given), weights, outputs))


# The compiler cannot trace this attribute, so it is read from the real parameter.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def grad_dtype(parameter: Tensor) -> torch.dtype | None:
    return parameter.grad_dtype


def detached(tensors: Sequence[Tensor], *, refuses: bool = True) -> list[Tensor]:
    if refuses and torch.is_grad_enabled() and any(map(dispatch.has_history, tensors)):
        dispatch.refuse_history()
    return [tensor.detach() for tensor in tensors]
