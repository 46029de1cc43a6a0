"""Puts a tap on the result of each call of a known layer.

The call itself runs unchanged, and keeps its own graph. A tap that the plan gives no work hands
its gradient to that graph, so every other use of autograd, to any order, is torch's own.
"""

import copy
import itertools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._monitor import layers
from floodingx_ext._monitor.collector import Key
from floodingx_ext._monitor.graph import kind_of
from floodingx_ext._monitor.layers import Layer

Call = Callable[..., Any]

_PLAIN = (Tensor, torch.nn.Parameter)


class _ClassTap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, roles: list[str], *tensors: Tensor) -> Tensor:
        ctx.layer, ctx.roles, ctx.work = layer, roles, None
        ctx.set_materialize_grads(False)
        if (
            "input" in roles and "weight" in roles
        ):  # a checkpoint must be free to drop a made weight
            ctx.save_for_backward(*tensors[1 : 3 if layer.weight is None else 2])
        return tensors[0].detach()  # not a view, which an in-place ReLU could not change

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, ...]:
        results = {"result": delta}
        if ctx.work is not None and delta is not None and not ctx.work[0].is_paused:
            saved = ctx.saved_tensors  # checkpointing runs its layers again here, with their taps
            needs = dict(zip(ctx.roles, ctx.needs_input_grad[2:], strict=True))
            (into, layout), layer, input = ctx.work, ctx.layer, saved[0] if saved else None
            if len(saved) > 1:
                layer = copy.copy(layer)
                layer.weight = saved[1]
            results = into.run(layer.backward, delta, input, needs, into, layout) or results
        return None, None, *map(results.get, ctx.roles)


TAP_NODE = f"{_ClassTap.__name__}Backward"


def beneath_taps(node: Any) -> Any:
    """Return torch's own node of a layer, which from now on gets the layer's gradient."""
    while type(node).__name__ == TAP_NODE:
        node.layer.may_replace = False
        node = node.next_functions[0][0]
    return node


def is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_complex())
        and tensor.numel() > 0
    )


class Taps:
    """Each method takes the arguments of one of torch's functions, after the function itself."""

    def __init__(self, names: Mapping[int, str]):
        self._names = names
        self.loss_scale: Tensor | None = None  # a GradScaler's

    def _is_plain(self, parameter: Any) -> bool:
        """Beside an ordinary result, a parameter can only be odd by its class or its layout."""
        is_parameter = type(parameter) is torch.nn.Parameter
        if parameter is None or (is_parameter and parameter.layout == torch.strided):
            return True
        return is_ordinary(parameter)

    def _key_of(self, tensor: Any) -> Key:
        if name := self._names.get(id(tensor)):
            return name
        node = getattr(tensor, "grad_fn", None)
        return "" if node is None else (node, tensor.output_nr)

    def _can_tap(self, result: Any, input: Any, weight: Any, bias: Any = None) -> bool:
        return (
            bool(self._key_of(weight) or self._key_of(bias))
            and is_ordinary(result)
            and result.requires_grad
            and (input is None or is_ordinary(input))
            and self._is_plain(weight)
            and self._is_plain(bias)
        )

    def _tap(self, layer: Layer, result: Tensor, input: Any, weight: Any, bias: Any = None) -> Any:
        layer.weight_name, layer.bias_name = self._key_of(weight), self._key_of(bias)
        layer.weight = weight if id(weight) in self._names else None
        roles, tensors = ["result"], [result]
        keyed = ("weight", weight, layer.weight_name), ("bias", bias, layer.bias_name)
        for role, tensor, key in ("input", input, True), *keyed:
            if tensor is not None:
                roles.append(role if key else "unwatched")
                tensors.append(tensor)
        return _ClassTap.apply(layer, roles, *tensors)

    def _autocast(self, input: Any, weight: Any) -> Any:
        """Cast as autocast is about to, so that the tap saves no wider copy of the input."""
        if not (torch._C._is_any_autocast_enabled() and self._key_of(weight)):
            return input
        if is_ordinary(input) and input.dtype == torch.float32:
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

    def experts(
        self, call: Call, input: Any, mat2: Any, offs: Any = None, *rest: Any, **options: Any
    ) -> Any:
        result = call(input, mat2, offs, *rest, **options)
        is_grouped = offs is not None and (input.ndim, mat2.ndim) == (2, 3)
        if not is_grouped or any(own is not None for own in (*rest, *options.values())):
            return result
        # transformers keeps [experts, outputs, inputs], and its parts need never be whole.
        weight: Any = mat2._base if kind_of(mat2.grad_fn) == "TransposeBackward0" else None
        if not (id(weight) in self._names and weight.detach().mT.is_set_to(mat2)):
            weight = mat2
        if not self._can_tap(result, input, weight):
            return result
        layer = layers.Experts(mat2.size(2), mat2.size(1), weight is mat2, offs)
        return self._tap(layer, result, input, weight)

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
        layer = layers.Embedding(input, weight, options["padding_idx"])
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

    def multiply(self, call: Call, input: Any, other: Any, *rest: Any, **options: Any) -> Any:
        """Expand a shared factor first, so that its fork needs nothing that a checkpoint holds."""
        if isinstance(input, Tensor) and isinstance(other, Tensor):
            if other.ndim == 0 and input.ndim < 2 and _is_called_by_a_scaler():
                self.loss_scale = other.clone()
            elif self._is_spread(other, input):
                other = _expanded(other, input)
            elif self._is_spread(input, other) and not call.__name__.endswith("_"):
                input = _expanded(input, other)
        return call(input, other, *rest, **options)

    def _is_spread(self, shared: Tensor, beside: Tensor) -> bool:
        # A 0-d tensor takes no part in type promotion, but its expansion would.
        if not (shared.requires_grad and shared.ndim and all(map(is_ordinary, (shared, beside)))):
            return False
        if id(shared) in self._names:
            return shared.shape != beside.shape
        is_one_line = shared.ndim == beside.ndim and shared.size(0) == 1 < beside.size(0)
        return not shared.is_leaf and (shared.ndim < beside.ndim or is_one_line)


def _expanded(shared: Tensor, beside: Tensor) -> Tensor:
    shape = torch.broadcast_tensors(shared.detach(), beside.detach())[0].shape
    # Autograd adds up the gradient before it rounds that to a narrower tensor.
    return shared.to(torch.promote_types(shared.dtype, beside.dtype)).expand(shape)


def _is_called_by_a_scaler() -> bool:
    """Nothing in the graph tells a GradScaler's factor from a weight of the loss."""
    frames = (frame for frame, _ in itertools.islice(traceback.walk_stack(None), 8))
    scaling = (frame for frame in frames if frame.f_code.co_name in ("scale", "apply_scale"))
    return any("grad_scaler" in frame.f_globals.get("__name__", "") for frame in scaling)


def _is_affine(weight: Tensor, bias: Tensor | None, outputs: int) -> bool:
    return weight.ndim == 2 and (bias is None or bias.shape == (weight.size(outputs),))


_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
TAPPED: dict[Any, Call] = {
    F.linear: Taps.linear,
    torch.addmm: Taps.addmm,
    F.embedding: Taps.embedding,
    getattr(torch, "_grouped_mm", None): Taps.experts,  # a monitor checks that it is there
    **dict.fromkeys((*_CONVOLUTIONS, *_TRANSPOSED), Taps.convolution),
    **dict.fromkeys((F.layer_norm, F.rms_norm), Taps.layer_norm),
    **dict.fromkeys((F.batch_norm, F.group_norm, F.instance_norm), Taps.channel_norm),
    **dict.fromkeys((Tensor.mul, Tensor.mul_, torch.mul), Taps.multiply),
}
