"""The parts of MPS that torch decides outside its dispatcher."""

import torch

_aten = torch.library.Library("aten", "IMPL")


def attention(query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
    """torch's own choice of a kernel knows MPS only in a build for it."""
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    if dropout and not needs_grad:  # as Metal's kernel does: pytorch/pytorch#184126
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    math = torch._scaled_dot_product_attention_math
    return math(query, key, value, mask, dropout, is_causal, **options)[0]


def install():
    torch._C._has_mps = True
    for key in ("AutogradMPS", "MPS"):
        _aten.impl("scaled_dot_product_attention", attention, key)
