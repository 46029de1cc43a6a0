"""Quicker linear layers for the models that an attack asks, on AMD processors with AVX-512.

There, torch's float32 matrix products (MKL) run at half the speed of its oneDNN ones, and they are
most of an attack's time. Both compute in float32, so the scores differ only in their rounding.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_LEAST_MULTIPLICATIONS = 2**23  # below that, the copies to and from oneDNN cost more than it saves


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
            or not torch.backends.mkldnn.enabled
            or not _is_plain(input)
            or input.dim() not in (2, 3)
            or input.numel() * self.out_features < _LEAST_MULTIPLICATIONS
        ):
            return super().forward(input)
        return nn.functional.linear(input.to_mkldnn(), self.weight, self.bias).to_dense()


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_stock = type(tensor) in (Tensor, nn.Parameter)
    return is_stock and is_dense and tensor.is_cpu and tensor.dtype == torch.float32


def _is_onednn_quicker() -> bool:
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = features.get("sse4a", False)  # no other maker has these instructions
    return bool(is_amd and features.get("avx512_f") and torch.backends.mkldnn.is_available())


def quicken_linear_layers(model: nn.Module) -> None:
    """This changes ``model``, which must therefore be our own copy."""
    for module in model.modules() if _is_onednn_quicker() else ():
        if type(module) is nn.Linear and _is_plain(module.weight):
            module.__class__ = _OneDnnLinear
