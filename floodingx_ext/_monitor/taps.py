"""Puts a tap on the result of each call of a known layer.

The call itself runs unchanged, and keeps its own graph. A tap that the plan gives no work hands
its gradient to that graph, so every other use of autograd, to any order, is torch's own.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._monitor import layers
from floodingx_ext._monitor.layers import Layer

Call = Callable[..., Any]


class _ClassTap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, roles: list[str], *tensors: Tensor) -> Tensor:
        ctx.layer, ctx.roles, ctx.work = layer, roles, None
        ctx.set_materialize_grads(False)
        if "input" in roles and "weight" in roles:
            ctx.save_for_backward(tensors[1])
        return tensors[0].detach()  # not a view, which an in-place ReLU could not change

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, ...]:
        results = {"result": delta}
        if ctx.work is not None and delta is not None:
            saved = ctx.saved_tensors  # checkpointing runs its layers again here, with their taps
            needs = dict(zip(ctx.roles, ctx.needs_input_grad[2:], strict=True))
            into, stride = ctx.work
            with into.lock, torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                input = saved[0] if saved else None
                results = ctx.layer.backward(delta, input, needs, into, stride) or results
        return None, None, *map(results.get, ctx.roles)


TAP_NODE = f"{_ClassTap.__name__}Backward"


def beneath_taps(node: Any) -> Any:
    """Return torch's own node of a layer, which from now on gets the layer's gradient."""
    while type(node).__name__ == TAP_NODE:
        node.layer.may_replace = False
        node = node.next_functions[0][0]
    return node


def _is_ordinary(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_complex())
        and tensor.numel() > 0
    )


class Taps:
    """Each method takes the arguments of one of torch's functions, after the function itself."""

    def __init__(self, names: Mapping[int, str]):
        self._names = names

    def _is_plain(self, parameter: Any) -> bool:
        """Beside an ordinary result, a parameter can only be odd by its class or its layout."""
        is_parameter = type(parameter) is torch.nn.Parameter
        if parameter is None or (is_parameter and parameter.layout == torch.strided):
            return True
        return _is_ordinary(parameter)

    def _can_tap(self, result: Any, input: Any, weight: Any, bias: Any = None) -> bool:
        return (
            (id(weight) in self._names or id(bias) in self._names)
            and _is_ordinary(result)
            and result.requires_grad
            and (input is None or _is_ordinary(input))
            and self._is_plain(weight)
            and self._is_plain(bias)
        )

    def _tap(self, layer: Layer, result: Tensor, input: Any, weight: Any, bias: Any = None) -> Any:
        layer.weight_name, layer.bias_name = (self._names.get(id(p), "") for p in (weight, bias))
        layer.weight = weight if layer.weight_name else None
        roles, tensors = ["result"], [result]
        for role, tensor in ("input", input), ("weight", weight), ("bias", bias):
            if tensor is not None:
                roles.append(role if role == "input" or id(tensor) in self._names else "unwatched")
                tensors.append(tensor)
        return _ClassTap.apply(layer, roles, *tensors)

    def _autocast(self, input: Any, weight: Any) -> Any:
        """Cast as autocast is about to, so that the tap saves no wider copy of the input."""
        if not (torch._C._is_any_autocast_enabled() and id(weight) in self._names):
            return input
        if _is_ordinary(input) and input.dtype == torch.float32:
            device = input.device.type
            if torch.is_autocast_enabled(device):
                return input.to(torch.get_autocast_dtype(device))
        return input

    def linear(self, call: Call, input: Any, weight: Any, bias: Any = None) -> Any:
        input = self._autocast(input, weight)
        result = call(input, weight, bias)
        if not self._can_tap(result, input, weight, bias) or not _is_affine(weight, bias, 0):
            return result
        return self._tap(layers.Linear(*weight.shape), result, input, weight, bias)

    def addmm(
        self, call: Call, input: Any, mat1: Any, mat2: Any, *rest: Any, **options: Any
    ) -> Any:
        """GPT-2's Conv1D is a linear layer with a transposed weight."""
        mat1 = self._autocast(mat1, mat2)
        result = call(input, mat1, mat2, *rest, **options)
        if rest or options or not self._can_tap(result, mat1, mat2, input):
            return result
        if not _is_affine(mat2, input, 1):
            return result
        layer = layers.Linear(mat2.size(1), mat2.size(0), is_transposed=True)
        return self._tap(layer, result, mat1, mat2, input)

    def convolution(
        self, call: Call, input: Any, weight: Any, bias: Any = None, *rest: Any, **options: Any
    ) -> Any:
        input = self._autocast(input, weight)
        result = call(input, weight, bias, *rest, **options)
        if not self._can_tap(result, input, weight, bias):
            return result
        if (layer := layers.Convolution.of(result, input, weight)) is None:
            return result
        return self._tap(layer, result, input, weight, bias)

    def embedding(self, call: Call, input: Any, weight: Any, **options: Any) -> Any:
        result = call(input, weight, **options)
        if options["scale_grad_by_freq"] or not self._can_tap(result, None, weight):
            return result
        layer = layers.Embedding(input, weight.size(1), options["padding_idx"])
        return self._tap(layer, result, None, weight)

    def layer_norm(self, call: Call, input: Any, shape: Any, **options: Any) -> Any:
        dims = 1 if isinstance(shape, int) else len(shape)
        return self._norm(call, input, (shape,), options, input.shape[-dims:], input.shape[-dims:])

    def channel_norm(self, call: Call, input: Any, *rest: Any, **options: Any) -> Any:
        if options.get("training") or not options.get("use_input_stats", True):
            return call(input, *rest, **options)
        item = input.shape[1:]
        return self._norm(call, input, rest, options, item, (*item[:1], *[1] * (len(item) - 1)))

    def _norm(
        self, call: Call, input: Any, rest: Any, options: dict[str, Any], item: Any, shared: Any
    ) -> Any:
        result = call(input, *rest, **options)
        # Without these, the call only normalises, and moves no running statistics.
        dropped = ("weight", "bias", "running_mean", "running_var")
        bare = {name: value for name, value in options.items() if name not in dropped}
        layer = layers.Norm(item, shared, lambda values: call(values, *rest, **bare))
        return self.on_norm(layer, result, input, options["weight"], options.get("bias"))

    def on_norm(self, layer: Layer, result: Tensor, input: Any, weight: Any, bias: Any) -> Any:
        if not self._can_tap(result, input, weight, bias):
            return result
        return self._tap(layer, result, input, weight, bias)

    def expand(self, call: Call, input: Any, *sizes: Any, **options: Any) -> Any:
        return self._spread(input, call(input, *sizes, **options))

    def elementwise(self, call: Call, input: Any, other: Any, *rest: Any, **options: Any) -> Any:
        """Expand a parameter or lookup first: a broadcast adds up the rows of its gradient."""
        if self._is_shared(other):
            other = self._expanded(other, input)
        elif self._is_shared(input) and not call.__name__.endswith("_"):
            input = self._expanded(input, other)
        return call(input, other, *rest, **options)

    def _is_shared(self, tensor: Any) -> bool:
        return id(tensor) in self._names or _lookup_of(tensor) is not None

    def _expanded(self, shared: Tensor, beside: Any) -> Any:
        # A 0-d tensor takes no part in type promotion, but its expansion would.
        if not (shared.ndim and _is_ordinary(beside)) or shared.shape == beside.shape:
            return shared
        expanded = torch.broadcast_tensors(shared.detach(), beside.detach())[0]
        if expanded.shape == shared.shape:
            return shared
        # Autograd adds up the gradient before it rounds that to a narrower parameter.
        wide = shared.to(torch.promote_types(shared.dtype, beside.dtype))
        return self._spread(shared, wide.expand(expanded.shape))

    def _spread(self, shared: Tensor, expanded: Tensor) -> Any:
        if (lookup := _lookup_of(shared)) is not None:
            is_whole = expanded.size(-1) == shared.size(-1)
            if is_whole and self._can_tap(expanded, None, lookup.weight):
                ids = lookup.ids.expand(expanded.shape[:-1])
                layer = layers.Embedding(ids, lookup.features, lookup.padding)
                layer.spreads = shared.grad_fn
                return self._tap(layer, expanded, None, lookup.weight)
        elif self._can_tap(expanded, None, None, shared):
            ones = next((i for i, size in enumerate(shared.shape) if size > 1), shared.ndim)
            own = shared.shape[ones:]
            item = expanded.shape[expanded.ndim - len(own) :]
            return self._tap(Layer(item, own, 0), expanded, None, None, shared)
        return expanded


def _lookup_of(tensor: Any) -> layers.Embedding | None:
    layer = getattr(getattr(tensor, "grad_fn", None), "layer", None)
    return layer if isinstance(layer, layers.Embedding) and layer.spreads is None else None


def _is_affine(weight: Tensor, bias: Tensor | None, outputs: int) -> bool:
    return weight.ndim == 2 and (bias is None or bias.shape == (weight.size(outputs),))


_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_ELEMENTWISE = (Tensor.add, Tensor.add_, Tensor.mul, Tensor.mul_, torch.add, torch.mul)
TAPPED: dict[Any, Call] = {
    F.linear: Taps.linear,
    torch.addmm: Taps.addmm,
    F.embedding: Taps.embedding,
    Tensor.expand: Taps.expand,
    **dict.fromkeys((*_CONVOLUTIONS, *_TRANSPOSED), Taps.convolution),
    **dict.fromkeys((F.layer_norm, F.rms_norm), Taps.layer_norm),
    **dict.fromkeys((F.batch_norm, F.group_norm, F.instance_norm), Taps.channel_norm),
    **dict.fromkeys(_ELEMENTWISE, Taps.elementwise),
}
