"""Stands in for the Hub's kernels of a Llama: Functions that autograd cannot see into."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import rotate_half


class Opaque(torch.autograd.Function):
    """Its backward can run only once, as that of a kernel that writes over what it saved."""

    @staticmethod
    def forward(ctx, function, *tensors):
        with torch.enable_grad():
            ctx.leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            ctx.results = function(*ctx.leaves)
        return tuple(result.detach() for result in ctx.results)

    @staticmethod
    def backward(ctx, *grads):
        return None, *torch.autograd.grad(ctx.results, ctx.leaves, grads)


class Norm(nn.Module):
    def forward(self, input):
        def normalise(x, weight):
            return [weight * x * (x.square().mean(-1, True) + self.variance_epsilon).rsqrt()]

        return Opaque.apply(normalise, input, self.weight)[0]


class Silu(nn.Module):
    def forward(self, input):
        return Opaque.apply(lambda x: [F.silu(x)], input)[0]


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return Opaque.apply(lambda *both: [x * cos + rotate_half(x) * sin for x in both], q, k)


def load(repository):
    """Takes the place of ``kernels.LayerRepository.load``, which would download the kernel."""
    layers = {"LigerRMSNorm": Norm, "Silu": Silu, "apply_rotary_transformers": Rotary}
    return layers[repository.layer_name]
