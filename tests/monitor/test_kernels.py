"""Packages that run only on a GPU, as Functions of their names and arguments in plain torch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.monitor.helpers import Net, check, classify

LABELS = torch.tensor([2, 0, 1, 0])
MASK = torch.arange(5) < torch.tensor([[5], [2], [4], [1]])


def function(path, compute):
    def forward(ctx, *arguments):
        ctx.save_for_backward(*arguments)
        return compute(*arguments)

    def backward(ctx, grad):
        with torch.enable_grad():
            given = [
                own.detach().requires_grad_(own.is_floating_point()) for own in ctx.saved_tensors
            ]
            compute(*given).backward(grad, inputs=[own for own in given if own.requires_grad])
        return tuple(own.grad for own in given)

    module, _, name = path.rpartition(".")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), {"__module__": module, **methods}).apply


def attend(*tensors):
    return F.scaled_dot_product_attention(*(t.transpose(-2, -3) for t in tensors)).transpose(-2, -3)


def attend_in_pieces(q, k, v, ends, _):
    pieces = itertools.pairwise(ends.tolist())
    return torch.cat([attend(q[a:b], k[a:b], v[a:b]) for a, b in pieces])


def padded(values, indices):
    result = values.new_zeros(MASK.numel(), *values.shape[1:])
    result[indices] = values
    return result


def attention(way, ends=None, is_real=True):
    def apply(name, compute, *arguments):
        return (function(f"flash_attn.{name}", compute) if is_real else compute)(*arguments)

    def layer(m, x):
        qkv = m.first(x).unflatten(2, (3, 2, 2)).unbind(2)
        if way == "dense":
            return apply("flash_attn_interface.FlashAttnFunc", attend, *qkv)
        indices, bounds = MASK.flatten().nonzero()[:, 0], torch.tensor(ends, dtype=torch.int32)
        name = "bert_padding.IndexFirstAxis"
        qkv = [apply(name, lambda t, i: t[i], own.flatten(0, 1), indices) for own in qkv]
        name = "flash_attn_interface.FlashAttnVarlenFunc"
        result = apply(name, attend_in_pieces, *qkv, bounds, bounds)
        return apply("bert_padding.IndexPutFirstAxis", padded, result, indices)

    def run(model):
        model._forward = lambda m, x: m.last(
            (
                checkpoint(layer, m, x, use_reentrant=False) if way == "checkpoint" else layer(m, x)
            ).reshape(4, -1)
        )
        return classify(torch.randn(4, 5, 3).double(), labels=LABELS)(model)

    return run


@pytest.mark.parametrize(
    ("way", "ends", "slow"),
    [
        ("dense", None, []),
        ("unpadded", [0, 5, 7, 11, 12], []),
        ("checkpoint", [0, 5, 7, 11, 12], []),
        ("two texts in a row", [0, 2, 5, 7, 11, 12], []),
        ("two rows in a sequence", [0, 5, 11, 12], ["first"]),
    ],
)
def test_flash_attention(way, ends, slow):
    model = Net(None, first=nn.Linear(3, 12), last=nn.Linear(20, 3))
    check(model, attention(way, ends), LABELS, slow=slow, reference_run=attention(way, ends, False))


class FusedRMSNorm(nn.RMSNorm):
    __module__ = "apex.normalization.fused_layer_norm"

    def forward(self, x):
        path = f"{self.__module__}.FusedRMSNormAffineFunction"
        return function(path, lambda x, weight: F.rms_norm(x, [3], weight, 0.1))(x, self.weight)


def test_a_norm_of_apex():
    model = nn.Sequential(nn.Linear(3, 3), FusedRMSNorm(3, eps=0.1)).double()
    check(model, classify(torch.randn(4, 5, 3).double(), labels=LABELS), LABELS)
