"""Gradient accordance, the Gram and cosine matrices behind it, and weighted sums."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from floodingx_ext._accordance import destination, dispatch, dot_grad, plain, sums
from floodingx_ext._accordance.aliases import find_aliased, refuse_aliased
from floodingx_ext._accordance.checks import check_no_gradient_is_missing
from floodingx_ext._accordance.derivatives import EAGER
from floodingx_ext._accordance.extension import native
from floodingx_ext._accordance.forms import BY_LABEL_HINT, Gradients, Grads, parse
from floodingx_ext._accordance.labels import Labels, pairable_indices
from floodingx_ext._accordance.sharded import is_sharded
from floodingx_ext._accordance.slots import Slots, flattened
from floodingx_ext._accordance.weights import Weights, read_weights
from floodingx_ext._utils import Group, resolve_group, uncompiled

_Result = TypeVar("_Result")


def accordance(
    grads: Grads, labels: Labels, *, batches: Labels | None = None, differentiable: bool = False
) -> Tensor:
    """Return the mean cosine between gradients of different classes, as a 0-d tensor.

    ``grads`` holds G gradients: a sequence of sequences or dicts of tensors, a dict of tensors
    with one row per gradient, one ``[G, ...]`` tensor, or a sequence of G tensors. ``labels``
    gives each gradient's class. With ``batches``, only pairs from different batches count.

    Every pair of classes weighs the same, however many gradients each has. A zero gradient has
    cosine 0 with everything; inf or NaN anywhere gives NaN. The result has autograd history only
    if ``differentiable``, which limits G to 8,192.

    >>> grads = torch.tensor([[1.0, 0.0], [0.0, 2.0], [-3.0, 0.0]])
    >>> accordance(grads, ["good", "good", "bad"])
    tensor(-0.5000)
    """
    if torch.compiler.is_compiling() and not _are_lists(labels, [] if batches is None else batches):
        return uncompiled(_accordance, parse(grads), labels, batches, differentiable)
    return _call(_accordance, parse(grads), labels, batches, differentiable)


def gram(grads: Grads, *, per_parameter: bool = False, differentiable: bool = False) -> Tensor:
    """Return all dot products between the gradients: float64, ``[G, G]`` or ``[T, G, G]``.

    ``grads`` is as for :func:`accordance`, with G at most 8,192. The row and column of a
    gradient that holds inf or NaN are NaN.

    >>> gram(torch.tensor([[1.0, 2.0], [3.0, 0.0]]))
    tensor([[5., 3.],
            [3., 9.]], dtype=torch.float64)
    """
    return _call(_matrix, parse(grads), False, bool(per_parameter), differentiable)


def cosine_matrix(
    grads: Grads, *, per_parameter: bool = False, differentiable: bool = False
) -> Tensor:
    """Return all cosines between the gradients: ``[G, G]`` or ``[T, G, G]``.

    ``grads`` is as for :func:`accordance`, with G at most 8,192. There is no epsilon: a tiny
    gradient keeps its direction, and a zero gradient has cosine 0 even with itself.

    >>> cosine_matrix(torch.tensor([[3e-30, 4e-30], [1.0, 0.0], [0.0, 0.0]]))
    tensor([[1.0000, 0.6000, 0.0000],
            [0.6000, 1.0000, 0.0000],
            [0.0000, 0.0000, 0.0000]])
    """
    return _call(_matrix, parse(grads), True, bool(per_parameter), differentiable)


def combine(
    grads: Grads,
    weights: Weights,
    *,
    add_to: destination.Destination | None = None,
    differentiable: bool = False,
    process_group: Group = None,
) -> Any:
    """Return the weighted sum of the gradients: a list, a dict or a tensor, as each of them is.

    ``grads`` is as for :func:`accordance`. ``weights`` holds G numbers; a tensor stays on its
    device. An entry of the sum is None where all are None, and sparse where all are sparse.

    With ``add_to``, a module or its parameters, the sum is added to their ``.grad`` and nothing is
    returned. Frozen parameters are left alone, and hooks do not run. If ``add_to`` is a DDP module,
    ``.grad`` is then averaged over its ranks. For any other on several processes, ``process_group``
    names the ranks to average over, or is False for none.

    >>> combine([{"w": torch.tensor([1.0, 2.0])}, {"w": torch.tensor([4.0, 0.0])}], [2, -0.5])
    {'w': tensor([0., 4.])}
    """
    if add_to is None:
        if process_group:
            raise ValueError("process_group says where .grad is averaged, so it needs add_to.")
        return _call(_combine, parse(grads), weights, differentiable)
    if differentiable:
        raise ValueError("add_to keeps no history in .grad, so it excludes differentiable=True.")
    if torch.compiler.is_compiling() and resolve_group(process_group) is not None:
        return uncompiled(_add_to, parse(grads), weights, add_to, process_group)
    return _call(_add_to, parse(grads), weights, add_to, process_group)


def _call(function: Callable[..., _Result], gradients: Gradients, *options: Any) -> _Result:
    """Gradients that cannot be traced break the graph, and are computed or refused eagerly."""
    if torch.compiler.is_compiling() and not _is_traceable(gradients):
        return uncompiled(function, gradients, *options)
    return function(gradients, *options)


def _is_traceable(gradients: Gradients) -> bool:
    tensors = flattened(gradients)[0]
    return len(tensors) > 0 and all(
        isinstance(t, Tensor) and t.layout == torch.strided and not is_sharded(t) for t in tensors
    )


def _are_lists(*labels: Any) -> bool:
    return all(
        isinstance(values, (list, tuple, range))
        and not any(isinstance(value, Tensor) for value in values)
        for values in labels
    )


def _operators() -> Any:
    from floodingx_ext._accordance import operators

    return operators


def _accordance(
    gradients: Gradients, labels: Labels, batches: Labels | None, differentiable: bool
) -> Tensor:
    classes = pairable_indices(gradients, labels, "labels")
    batch_ids = [] if batches is None else pairable_indices(gradients, batches, "batches")
    if differentiable:
        dots, cast = _gram_with_history(gradients, per_parameter=False)
        return cast(plain.accordance_from(dots, classes, batch_ids))
    if torch.compiler.is_compiling():
        return _traced("accordance", gradients, classes, batch_ids)
    return dispatch.accordance(gradients, classes, batch_ids)


def _matrix(
    gradients: Gradients, normalised: bool, per_parameter: bool, differentiable: bool
) -> Tensor:
    if differentiable:
        dots, cast = _gram_with_history(gradients, per_parameter)
        return cast(plain.cosines_from(dots)) if normalised else dots
    _check_size(gradients, per_parameter)
    if torch.compiler.is_compiling():
        return _traced("cosine_matrix" if normalised else "gram", gradients, per_parameter)
    return dispatch.matrix(gradients, normalised, per_parameter)


def _gram_with_history(
    gradients: Gradients, per_parameter: bool
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Also return what gives cosines their dtype and device."""
    _check_size(gradients, per_parameter)
    tensors, slots = flattened(gradients)
    if torch.compiler.is_compiling():
        operators = _operators()
        dots = operators.gram_with_history(tensors, *operators.fields(slots), per_parameter)
    else:
        dots = EAGER.gram(tensors, slots, per_parameter)
        refuse_aliased(find_aliased(gradients))
    _check_history(dots, "grads")
    dtype = plain.cosine_dtype(gradients)
    return dots, lambda cosines: cosines.to(dtype).to(tensors[0].device)


def _check_history(result: Tensor, arguments: str) -> None:
    if torch.is_grad_enabled() and not result.requires_grad:
        raise ValueError(
            f"differentiable=True, but no tensor in {arguments} has autograd history, so the "
            "result would be a constant that trains nothing. Take the gradients with "
            "torch.autograd.grad(..., create_graph=True). To only measure, leave differentiable "
            "out, or call under torch.no_grad()."
        )


def _traced(name: str, gradients: Gradients, *options: Any) -> Tensor:
    operators, (tensors, slots) = _operators(), flattened(gradients)
    operator = getattr(operators, name)
    result: Tensor = operator(operators.detached(tensors), *operators.fields(slots), *options)
    return result


def _check_size(gradients: Gradients, per_parameter: bool) -> None:
    count = gradients.size
    if count > plain.MAX_MATRIX_GRADIENTS:
        is_dict = gradients.stacked and gradients.keys is not None
        hint = "accordance itself has no such limit, unless it is differentiable."
        raise ValueError(
            f"grads holds {count:,} gradients, but a [G, G] result is limited to "
            f"{plain.MAX_MATRIX_GRADIENTS:,}. {BY_LABEL_HINT if is_dict else hint}"
        )
    if per_parameter and gradients.parameters * count * count > native.MAX_MATRIX_VALUES:
        raise ValueError(
            f"per_parameter=True on these grads would give [{gradients.parameters}, {count}, "
            f"{count}] values, but the limit is {native.MAX_MATRIX_VALUES:,}. "
            "Pass fewer parameters at a time."
        )


def _combine(gradients: Gradients, weights: Weights, differentiable: bool) -> Any:
    row, entries = _row_of(weights, gradients), None
    if not (differentiable or torch.compiler.is_compiling()):
        entries = dispatch.one_sum(gradients, row)
    if entries is None:
        entries = _entries_of_sum(gradients, row, differentiable, refuses=True)
    if gradients.keys is None:
        return entries[0]
    is_list = isinstance(gradients.keys, range)
    return entries if is_list else dict(zip(gradients.keys, entries, strict=True))


def _add_to(
    gradients: Gradients, weights: Weights, add_to: destination.Destination, process_group: Group
) -> None:
    row = _row_of(weights, gradients)
    if not torch.compiler.is_compiling():
        return dot_grad.add_on_all_ranks(gradients, row, add_to, process_group)
    parameters = destination.parameters_for(gradients, add_to, destination.parameters_in(add_to))
    stepped = destination.checked(gradients, parameters)
    steps = _entries_of_sum(gradients, row, differentiable=False, refuses=False)
    for parameter, step in zip(stepped, steps, strict=True):
        if parameter is not None:
            dot_grad.accumulate(parameter, step, _operators().grad_dtype(parameter))


def _row_of(weights: Weights, gradients: Gradients) -> Tensor:
    check_no_gradient_is_missing(gradients)
    return read_weights(weights, gradients)


def _entries_of_sum(
    gradients: Gradients, row: Tensor, differentiable: bool, *, refuses: bool
) -> list[Any]:
    tensors, slots = flattened(gradients)
    wanted = slots.for_one_sum()
    results = _one_sum([row, *tensors], slots, wanted, differentiable, refuses=refuses)
    if differentiable:
        _check_history(results[0], "grads and weights")
    entries: list[Any] = [None] * gradients.parameters
    for place, result in zip(wanted.places, results, strict=True):
        entries[place] = sums.only_row(result) if gradients.stacked else result
    return entries


def _one_sum(
    inputs: list[Tensor], slots: Slots, wanted: Slots, differentiable: bool, *, refuses: bool
) -> Sequence[Tensor]:
    """``inputs`` are the weights and then the gradients' tensors."""
    if torch.compiler.is_compiling():
        operators = _operators()
        row, *tensors = inputs if differentiable else operators.detached(inputs, refuses=refuses)
        fields = operators.fields(slots)
        return list(operators.combine_with_history(tensors, *fields, row, wanted.places))
    if differentiable:
        return EAGER.combine(inputs[1:], slots, inputs[0], wanted)
    if torch.is_grad_enabled() and any(map(dispatch.has_history, inputs)):
        dispatch.refuse_history()
    with torch.no_grad():
        return sums.weighted_sums(slots.filled(inputs[1:]), inputs[0], wanted)
