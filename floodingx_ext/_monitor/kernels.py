"""The Functions of other packages that are known: how each treats rows, and whether it repeats."""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floodingx_ext._monitor.graph import shape_of
from floodingx_ext._monitor.moves import Move
from floodingx_ext._monitor.rows import Layout
from floodingx_ext._monitor.rules import Edge, Rule, by_token


class Kernel(NamedTuple):
    pattern: str  # of a Function's module and name
    rule: Rule | None = None
    never_again: str | None = None  # the reason why its backward may run only once
    norm: str | None = None  # what it computes, if its weight is that of a norm


def _by_sequence(edge: Edge) -> int | None:
    """Attention has the rows first. Its inputs after queries, keys and values may be shared."""
    return 0 if edge.axis == 0 and edge.position < 3 and edge.ndim >= 4 else None


_OVERWRITES = "Liger's kernels write over their tensors, so that is never done. Turn them off."
_FLASH = r".*flash_?attn.*\."
_APEX = r"apex\..*\.Fused{0}NormAffine(MixedDtypes)?Function|.*For_apex_fused_{0}_norm_affine.*"
PADS, UNPADS = Kernel(_FLASH + "IndexPutFirstAxis"), Kernel(_FLASH + "IndexFirstAxis")
PACKED_ATTENTION = Kernel(_FLASH + "FlashAttnVarlen((Q?KV)Packed)?Func")
_KERNELS = (
    Kernel(r".*liger.*\.LigerRMSNormFunction", by_token, _OVERWRITES, "RMSNorm"),
    Kernel(r".*liger.*\.LigerLayerNormFunction", by_token, _OVERWRITES, "LayerNorm"),
    Kernel(
        r".*liger.*\.Liger((FusedGateUp)?SiLUMul|GELUMul|ReLUSquared|FusedAddRMSNorm|Softmax"
        "|(Strided|Llama4|Qwen2VLM)?Rope)Function",
        by_token,
        _OVERWRITES,
    ),
    Kernel(_APEX.format("RMS"), by_token, norm="RMSNorm"),
    Kernel(_APEX.format("Layer"), by_token, norm="LayerNorm"),
    Kernel(r"bitsandbytes\..*\.MatMul(4Bit|8bitLt|8bitFp)", by_token),
    Kernel(r"transformers\.models\.bloom\..*\.GeLUFunction", by_token),
    Kernel(_FLASH + "FlashAttn((Q?KV)Packed)?Func", _by_sequence),
    Kernel(r"torch\..*\.FlexAttentionAutogradOp", _by_sequence),
    PACKED_ATTENTION,
    PADS,
    UNPADS,
)


def kernel_of(node: Any) -> Kernel | None:
    function = getattr(node, "_forward_cls", None)
    return function and _by_name(f"{function.__module__}.{function.__name__}")


@functools.cache
def _by_name(name: str) -> Kernel | None:
    return next((own for own in _KERNELS if re.fullmatch(own.pattern, name, re.I)), None)


def move_of(node: Any, kernel: Kernel, vectors: list[Tensor]) -> Move | None:
    """``vectors`` are those of whole numbers that the Function's forward pass has used."""
    if kernel not in (PADS, UNPADS) or not vectors:
        return None
    whole = shape_of(node, 0) if kernel is PADS else shape_of(*node.next_functions[0])
    return Move(whole, vectors[:1], puts=kernel is PADS)


def through_packed_attention(
    node: Any, output: int, source: Any, vectors: list[Tensor], layout: Layout
) -> Layout | None:
    """Tokens attend to those of their sequence, so no sequence may hold two rows."""
    result, shape = shape_of(node, output), shape_of(*source)
    if output or not result[0] or result[0] != shape[0]:
        return None
    tokens = result[0]
    if (by_token := layout.in_items(result[1] * result[2])) is None:
        return None
    found = {tuple(own.tolist()) for own in set(vectors) if own.dtype == torch.int32}
    bounds = [own for own in found if own[:1] == (0,) and own[-1] == tokens]
    if len(bounds) != 1:  # queries and keys must have the same ones
        return None
    numbers = by_token.numbers(tokens, vectors[0].device)
    changes = ((numbers[1:] != numbers[:-1]).nonzero()[:, 0] + 1).tolist()
    return by_token.in_values(torch.Size(shape[1:]).numel()) if {*changes} <= {*bounds[0]} else None
