"""Parts are float32 at least. Opposed ones exceed their sum, so they overflow or round it off."""

import functools

import torch
from torch import Tensor


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    """As ``torch.bmm``, into a result that may be wider than the factors."""
    if left.dtype == out.dtype:
        torch.bmm(left, right, out=out)
    elif left.is_cuda and _can_widen(left.device):
        torch.bmm(left, right, out.dtype, out=out)
    else:
        torch.bmm(left.to(out.dtype), right.to(out.dtype), out=out)


@functools.cache
def _can_widen(device: torch.device) -> bool:
    """cuBLAS can from Ampere on. Trying costs one tiny product, and no wait."""
    one = torch.ones(1, 1, 1, dtype=torch.bfloat16, device=device)
    try:
        torch.bmm(one, one, torch.float32, out=torch.empty_like(one, dtype=torch.float32))
    except RuntimeError:
        return False
    return True
