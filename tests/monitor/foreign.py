"""Functions such as people write. Each takes a list for its calls, and has an equal in torch."""

import functools

import torch
from torch.nn.modules._functions import SyncBatchNorm


class Overwriting(torch.autograd.Function):
    """Writes its result over what it saved, unseen by autograd, as Liger's kernels do."""

    in_torch = staticmethod(torch.sin)

    @staticmethod
    def forward(ctx, x, calls=None):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.cos_().mul_(grad), None


class Counting(torch.autograd.Function):
    in_torch = staticmethod(torch.clone)

    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls = calls
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.append(grad.clone())
        return grad, None


class Reversal(torch.autograd.Function):
    in_torch = staticmethod(lambda x: 2 * x.detach() - x)
    forward = staticmethod(lambda ctx, x, calls=None: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: (-grad, None))


class Flipping(torch.autograd.Function):
    in_torch = staticmethod(lambda x: x.flip(0))
    forward = staticmethod(lambda ctx, x, calls=None: x.flip(0))
    backward = staticmethod(lambda ctx, grad: (grad.flip(0), None))


def sync_batch_norm(x):
    """Calls torch's own Function, whose operators exist only for GPUs, on [rows, channels]."""
    _add_operators_of_sync_batch_norm()
    group = torch.distributed.group.WORLD
    return SyncBatchNorm.apply(x, None, None, None, None, 1e-5, 0.1, group, group.size())


@functools.cache
def _add_operators_of_sync_batch_norm():
    def gather(x, means, scales, _, __, ___, eps, counts):
        shares = (counts / counts.sum())[:, None]
        mean = (shares * means).sum(0)
        return mean, (shares * (scales**-2 + (means - mean) ** 2)).sum(0).rsqrt()

    def reduce(grad, x, mean, *_):
        return grad.sum(0), (grad * (x - mean)).sum(0), x.new_empty(0), x.new_empty(0)

    def input_grad(grad, x, mean, scale, _, total, weighted, counts):
        return scale * (grad - (total + (x - mean) * scale**2 * weighted) / counts.sum())

    library = torch.library.Library("aten", "IMPL")
    for name, function in {
        "stats": lambda x, eps: (x.mean(0), (x.var(0, correction=0) + eps).rsqrt()),
        "gather_stats_with_counts": gather,
        "elemt": lambda x, _, __, mean, scale, eps: (x - mean) * scale,
        "backward_reduce": reduce,
        "backward_elemt": input_grad,
    }.items():
        library.impl(f"batch_norm_{name}", function, "CPU")
    return library
