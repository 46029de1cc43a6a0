"""Layers whose forward pass Liger, apex or transformers' Hub kernels have replaced by a Function.

A kernel does what its layer does, so the layer tells how it treats the rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._monitor import layers
from floodingx_ext._monitor.foreign import function_name
from floodingx_ext._monitor.graph import Place, kind_of, place_of
from floodingx_ext._monitor.kernels import kernel_of
from floodingx_ext._monitor.provenance import operands_of
from floodingx_ext._monitor.rules import Rule, by_token
from floodingx_ext._monitor.taps import Taps

# By the names under which transformers offers its layers to the Hub's kernels.
_ACTIVATIONS = {"SiLU", "GeLU", "GeluTanh", "FastGELU", "QuickGELU", "NewGELU"}
_BY_TOKEN = {"RMSNorm", "RMSNormZeroCentered", "rotary_pos_emb", *_ACTIVATIONS}
_NORMS: dict[str, Any] = {
    "RMSNorm": F.rms_norm,
    "RMSNormZeroCentered": F.rms_norm,
    "LayerNorm": F.layer_norm,
}


def may_be_swapped(module: torch.nn.Module) -> bool:
    is_of_apex = type(module).__module__.startswith("apex.")
    return is_of_apex or "variance_epsilon" in vars(module) or _hub_name(module) in _BY_TOKEN


def _hub_name(module: torch.nn.Module) -> str | None:
    return getattr(type(module), "kernel_layer_name", None)


def follow(module: Any, inputs: Any, result: Any, taps: Taps, rules: dict[Any, Rule]) -> Any:
    """Give the layer's Functions their rule, and return its result with a tap if it is a norm."""
    given = operands_of(inputs, {})
    if not given:
        return None
    if _hub_name(module) in _BY_TOKEN:
        rules.update(dict.fromkeys(_functions_between(given, result), by_token))
    node = result.grad_fn if isinstance(result, Tensor) else None
    kind = kernel.norm if (kernel := kernel_of(node)) else function_name(node) and _hub_name(module)
    if (normalise := _NORMS.get(kind or "")) is None:
        return None
    input, weight, bias = given[0], module.weight, getattr(module, "bias", None)
    width, epsilon = input.shape[-1:], vars(module).get("variance_epsilon", vars(module).get("eps"))
    if (
        epsilon is None
        or weight is None
        or weight.shape != width
        or not _takes_only(node, input, weight, bias)
    ):
        return None
    layer = layers.Norm(width, width, lambda values: normalise(values, width, eps=epsilon))
    return taps.on_norm(layer, result, input, weight, bias)


def _functions_between(inputs: list[Tensor], result: Any) -> list[Any]:
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in inputs)}
    pending: list[Any] = [tensor.grad_fn for tensor in operands_of([result], {})]
    found = []
    oldest = max((node._sequence_nr() for node in seen if node is not None), default=-1)
    while pending:
        if (node := pending.pop()) not in seen and node._sequence_nr() > oldest:
            seen.add(node)
            found += [node] if function_name(node) else []
            pending += [source for source, _ in node.next_functions]
    return found


def _takes_only(node: Any, *tensors: Tensor | None) -> bool:
    needed = (tensor for tensor in tensors if tensor is not None and tensor.requires_grad)
    edges = set(map(place_of, needed))
    taken = (edge for edge in node.next_functions if edge[0] is not None)
    return edges == {edge if edge in edges else _uncast(edge) for edge in taken}


def _uncast(place: Place) -> Any:
    """apex casts its arguments under autocast."""
    return place[0].next_functions[0] if kind_of(place[0]) == "ToCopyBackward0" else place
