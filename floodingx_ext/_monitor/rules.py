"""How each of torch's operations hands the rows of a gradient on to its inputs.

A rule follows from the operation and its shapes alone. An operation that has no rule is taken to
mix the rows, which costs time but never exactness. See Note [Layouts] in rows.py.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from floodingx_ext._monitor.graph import kind_of, shape_of


class Edge(NamedTuple):
    """The way from an operation's result, which holds the rows on ``axis``, to one input."""

    node: Any
    axis: int
    result_ndim: int
    position: int
    ndim: int


Rule = Callable[[Edge], int | None]  # gives the input's axis, if the rows stay apart


def _dims(edge: Edge, ndim: int, name: str | None = None) -> list[int]:
    name = name or ("_saved_dim" if hasattr(edge.node, "_saved_dim") else "_saved_dims")
    saved = getattr(edge.node, name)
    # A node reports a negative dimension as an unsigned 64-bit number.
    signed = [(dim + 2**63) % 2**64 - 2**63 for dim in ([saved] if type(saved) is int else saved)]
    return [dim % ndim for dim in signed]


def _aligned(edge: Edge) -> int | None:
    """The axes match from the right. One that is cut or broadcast fails the check of its size."""
    axis = edge.axis - edge.result_ndim + edge.ndim
    return axis if axis >= 0 else None


def _along_a_dim(edge: Edge) -> int | None:
    dims = _dims(edge, edge.ndim)
    return edge.axis if dims and edge.axis not in dims else None


def _reduced(edge: Edge) -> int | None:
    if edge.ndim == edge.result_ndim:
        return edge.axis
    dims = _dims(edge, edge.ndim)
    return [axis for axis in range(edge.ndim) if axis not in dims][edge.axis]


def _stacked(edge: Edge) -> int | None:
    (dim,) = _dims(edge, edge.result_ndim)
    return None if edge.axis == dim else edge.axis - (edge.axis > dim)


def _transposed(edge: Edge) -> int | None:
    one, other = (_dims(edge, edge.ndim, name)[0] for name in ("_saved_dim0", "_saved_dim1"))
    return {one: other, other: one}.get(edge.axis, edge.axis)


def _product(edge: Edge) -> int | None:
    """The left factor gives the result its rows, and the right one its columns."""
    own = edge.ndim - 2 + edge.position
    return edge.axis if edge.axis == own or edge.axis < edge.ndim - 2 else None


def _sum_and_product(edge: Edge) -> int | None:
    return _product(edge._replace(position=edge.position - 1)) if edge.position else _aligned(edge)


def _first_input(apart: Callable[[Edge], bool]) -> Rule:
    """Return the rule of a layer whose other inputs are weights, which all rows share."""
    return lambda edge: edge.axis if edge.position == 0 and apart(edge) else None


def _is_time_first(node: Any) -> bool:
    return "Mkldnn" in node.name() or not node._saved_batch_first


def by_token(edge: Edge) -> int | None:
    """For a Function that works along the last dimension, as a norm or an activation does."""
    return _aligned(edge) if edge.axis < edge.result_ndim - 1 else None


def by_row(edge: Edge) -> int | None:
    """For a Function that the user vouches for."""
    return edge.axis if edge.axis == 0 or edge.ndim == edge.result_ndim else None


def _keeps_sequences_apart(edge: Edge) -> bool:
    # The fused layer of the CPU gives its last state as [rows, units].
    is_sequence = edge.ndim == edge.result_ndim == 3
    return edge.axis == 1 and is_sequence and _is_time_first(edge.node)


def _is_pooled(edge: Edge) -> bool:
    """Global pooling in channels_last ends by changing the strides of its sizes of 1."""
    node, (source, _) = edge.node, edge.node.next_functions[0]
    rows, channels, *rest = shape_of(source, 0)
    is_mean = kind_of(source) == "MeanBackward1" and node._saved_storage_offset is None
    is_same = node._saved_size == (rows, channels, *rest) and node._saved_stride[:2] == (
        channels,
        1,
    )
    return is_mean and is_same and set(rest) == {1}


batch_first = _first_input(lambda edge: edge.axis == 0)

_RULES: list[tuple[Rule, str]] = [
    (_aligned, "Add Sub Rsub Mul Div Pow Where MaskedFill Maximum Minimum Clamp ClampMin ClampMax"),
    (_aligned, "Lerp Addcmul Addcdiv PreluKernel Expand Repeat Slice Split SplitWithSizes Cat"),
    (_aligned, "UnsafeSplit Chunk MseLoss SmoothL1Loss HuberLoss"),
    (_along_a_dim, "Softmax LogSoftmax SafeSoftmax Cumsum Cumprod Glu Gather IndexSelect"),
    (_along_a_dim, "Sort Topk Flip Roll Scatter ScatterAdd"),
    (_reduced, "Sum Mean Amax Amin Max Min Logsumexp Var Std VarMean StdMean Prod Select Unbind"),
    (_reduced, "LinalgVectorNorm Norm"),
    (_stacked, "Stack"),
    (_transposed, "Transpose"),
    (lambda edge: edge.ndim - 1 - edge.axis, "T"),
    (lambda edge: _dims(edge, edge.ndim)[edge.axis], "Permute"),
    (_product, "Mm Bmm"),
    (_sum_and_product, "Addmm Baddbmm"),
    (
        lambda edge: _aligned(edge) if edge.axis < edge.result_ndim - 2 else None,
        "ScaledDotProductFlashAttention ScaledDotProductFlashAttentionForCpu "
        "ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention",
    ),
    (batch_first, "Convolution NativeGroupNorm Mv Im2Col Col2Im PixelShuffle PixelUnshuffle"),
    (batch_first, "MaxPool2D MaxPool2DWithIndices MaxPool3DWithIndices AvgPool2D AvgPool3D"),
    (batch_first, "AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D AdaptiveMaxPool3D"),
    (batch_first, "ReflectionPad1D ReflectionPad2D ReplicationPad1D ReplicationPad2D"),
    (batch_first, "UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleLinear1D"),
    (batch_first, "UpsampleBilinear2D UpsampleBicubic2D UpsampleTrilinear3D"),
    (_first_input(lambda edge: edge.axis < edge.ndim - 1), "Linear"),
    (
        _first_input(lambda edge: edge.axis < edge.ndim - len(edge.node._saved_pad) // 2),
        "ConstantPadNd",
    ),
    (
        _first_input(lambda edge: edge.axis < edge.ndim - len(edge.node._saved_normalized_shape)),
        "NativeLayerNorm FusedRmsNorm",
    ),
    (  # InstanceNorm is BatchNorm with the rows among the channels
        _first_input(lambda edge: edge.axis == 1 or not edge.node._saved_training),
        "NativeBatchNorm CudnnBatchNorm",
    ),
    (_first_input(_is_pooled), "AsStrided"),
    (_first_input(lambda edge: edge.axis == 0 and edge.ndim == edge.result_ndim == 2), "GroupedMm"),
    (_first_input(_keeps_sequences_apart), "MkldnnRnnLayer CudnnRnn"),
]
_SAME_ORDER = """
    View UnsafeView ReshapeAlias Squeeze Unsqueeze Alias Clone ToCopy NativeDropout Tril Triu Neg
    Abs Exp Expm1 Log Log1P Sqrt Rsqrt Reciprocal Sin Cos Erf NanToNum Relu Gelu Silu Mish Tanh
    Sigmoid LogSigmoid Elu Celu LeakyRelu Softplus Hardtanh Hardswish Hardsigmoid Threshold
"""


def node_names(operations: str) -> list[str]:
    # The number tells torch's overloads apart. An autograd.Function of the same name has none.
    return [f"{name}Backward{overload}" for name in operations.split() for overload in range(4)]


KEEP_STRIDE = frozenset(node_names(_SAME_ORDER))
RULES = {name: rule for rule, operations in _RULES for name in node_names(operations)}


def input_stride(
    rule: Rule, node: Any, output: int, position: int, stride: int, rows: int
) -> int | None:
    """Return the stride of the gradient that ``node`` gives one input, if it has one."""
    try:
        result, shape = shape_of(node, output), shape_of(*node.next_functions[position])
        if rule is _aligned and result == shape:
            return stride
        # Any stride is true of an empty gradient. This one leads back to that of what was sliced.
        result, shape = ([size or 1 for size in own] for own in (result, shape))
        step = 1
        for axis in reversed(range(len(result))):
            if stride % step == 0 and step * result[axis] % (stride * rows) == 0:
                own = rule(Edge(node, axis, len(result), position, len(shape)))
                if own is None or shape[own] != result[axis]:
                    return None
                return stride // step * math.prod(shape[own + 1 :]) or None
            step *= result[axis]
    # The attributes of a node are private, and a nested tensor has no such strides.
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        pass
    return None
