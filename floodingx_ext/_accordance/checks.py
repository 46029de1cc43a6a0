"""The slow, thorough look at input that the native module declined. It names what is wrong."""

import functools

import torch
from torch import Tensor

from floodingx_ext._accordance.forms import SAME_PARAMETERS_HINT, Gradients, describe_type
from floodingx_ext._utils import private

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Without these private tests, the kernels still refuse such tensors, since they have no address.
_is_functional = getattr(torch, "_is_functional_tensor", lambda _: False)
_is_lazy_zero = getattr(Tensor, "_is_zerotensor", lambda _: False)


def check(gradients: Gradients, *, is_sum: bool = False) -> tuple[Gradients, list[torch.device]]:
    """Return plain strided or coalesced COO tensors, and each parameter's device.

    A parameter has one shape, dtype and device in all gradients. In a sum, a gradient may be all
    None, as it is in some derivatives.
    """
    if not is_sum:
        check_no_gradient_is_missing(gradients)
    columns, devices = [], []
    for parameter in range(gradients.parameters):
        column = gradients.column(parameter)
        present = [index for index, entry in enumerate(column) if entry is not None]
        for index in present:
            name, first = gradients.name(index, parameter), present[0]
            column[index] = _plain_tensor(column[index], name)
            if column[index].device != column[first].device:
                raise ValueError(
                    f"{name} is on {column[index].device}, but {gradients.name(first, parameter)} "
                    f"is on {column[first].device}. Move all gradients to one device."
                )
            check_shape(gradients, parameter, column, index, first)
        columns.append(_promoted(column))
        devices.append(column[present[0]].device if present else None)
    usual = next(device for device in devices if device is not None)
    return gradients.with_columns(columns), [device or usual for device in devices]


def check_no_gradient_is_missing(gradients: Gradients) -> None:
    if gradients.stacked and all(entry is None for entry in gradients.entries):
        raise ValueError("grads holds no tensor for the parameters in question.")
    if not gradients.stacked:
        for index, gradient in enumerate(gradients.entries):
            if all(entry is None for entry in gradient):
                raise ValueError(
                    f"grads[{index}] holds no tensor: it is empty or all None. Check that the "
                    "loss depends on the parameters, and that backward ran before .grad was read."
                )


def _plain_tensor(entry: object, name: str) -> Tensor:
    if not isinstance(entry, Tensor):
        raise TypeError(f"{name} is {describe_type(entry)}, but must be a tensor or None.")
    if entry.dtype not in _DTYPES:
        raise TypeError(
            f"{name} has dtype {entry.dtype}, but must be float32, bfloat16, float16 or float64."
        )
    if type(entry).__name__ == "DTensor":
        raise TypeError(
            f"{name} is a DTensor, which the tracker cannot hold. accordance, gram, "
            "cosine_matrix and combine take sharded gradients."
        )
    if type(entry).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(entry).__name__}, which does not hold its values as a plain "
            "tensor does. Pass real, plain tensors."
        )
    if torch.func.debug_unwrap(entry) is not entry or _is_functional(entry):
        raise TypeError(
            f"{name} is wrapped by a torch.func transform. "
            "Return the gradients from the transform, and pass its result."
        )
    if entry.is_meta or entry.is_nested or entry.is_mkldnn:
        kind = "meta" if entry.is_meta else "nested" if entry.is_nested else "MKL-DNN"
        raise TypeError(f"{name} is a {kind} tensor. Pass dense or sparse tensors with values.")
    tensor = Tensor.detach(entry if entry.layout != torch.strided else entry.as_subclass(Tensor))
    if tensor.layout != torch.strided:
        return _coalesced(tensor.to_sparse_coo(), name)
    if _is_lazy_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    check_storage(tensor, name)
    return tensor.resolve_neg()


def _coalesced(tensor: Tensor, name: str) -> Tensor:
    check_storage(tensor, name)
    indices = private(tensor, "_indices")()
    sizes = indices.new_tensor(tensor.shape[: len(indices)])[:, None]
    if ((indices < 0) | (indices >= sizes)).any():
        raise ValueError(f"{name} has a sparse index outside its shape {tuple(tensor.shape)}.")
    return tensor.coalesce()


def check_storage(tensor: Tensor, name: str) -> None:
    if tensor.is_sparse:
        check_storage(private(tensor, "_indices")(), name)
        tensor = private(tensor, "_values")()
    if tensor.numel() == 0:
        return
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + reach + 1) * tensor.element_size()
    held = tensor.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"{name} needs {needed} bytes of storage, but has {held}: it was freed or resized. "
            "Pass the gradients while their memory is still theirs."
        )


def check_shape(
    gradients: Gradients, parameter: int, column: list[Tensor], index: int, first: int
) -> None:
    shape, expected = tuple(column[index].shape), tuple(column[first].shape)
    if gradients.stacked and shape[:1] != (gradients.size,):
        raise ValueError(
            f"{gradients.name(index, parameter)} has shape {shape}, but the entries before it have "
            f"{gradients.size} rows. In a dict, every tensor has one row per gradient; "
            "for one dict per gradient, pass a list of dicts."
        )
    if shape != expected:
        flat = "A sequence of tensors is read as one flat gradient each. "
        raise ValueError(
            f"{gradients.name(index, parameter)} has shape {shape}, but grads[{first}] has "
            f"{expected} there. {flat if gradients.keys is None else ''}{SAME_PARAMETERS_HINT}"
        )


def _promoted(column: list[Tensor | None]) -> list[Tensor | None]:
    dtypes = {entry.dtype for entry in column if entry is not None}
    if len(dtypes) < 2:
        return column
    dtype = functools.reduce(torch.promote_types, dtypes)
    return [None if entry is None else entry.to(dtype) for entry in column]
