"""Other ways to compute accordance, each given every head start that it can use.

Flat views, pair weights, buffers and TorchJD's stacked Jacobians are made before the clock starts.
Gradients alternate between two classes.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Peers = dict[str, Callable[[], Tensor]]
USUAL_WAY = "cat + cosine_similarity"


def _class_means(count: int, device: torch.device) -> Tensor:
    members = torch.stack([torch.arange(count, device=device) % 2 == label for label in (0, 1)])
    return members / members.sum(1, keepdim=True)


def _from_gram(dots: Tensor, means: Tensor) -> Tensor:
    dots = dots.to(means.dtype)
    weights = means * dots.diagonal().rsqrt()
    return weights[0] @ dots @ weights[1]


def float64_gram(columns: Sequence[Sequence[Tensor] | Tensor]) -> Tensor:
    """A column holds one parameter of every gradient."""
    blocks = (torch.stack([row.flatten() for row in column]).double() for column in columns)
    return functools.reduce(torch.add, (block @ block.T for block in blocks))


def float64_accordance(columns: Sequence[Sequence[Tensor] | Tensor]) -> float:
    dots = float64_gram(columns)
    lengths = dots.diagonal().sqrt()
    return (dots / lengths / lengths[:, None])[0::2, 1::2].mean().item()


def _sum(terms: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum(0, dtype=torch.float32)


def _torchjd(jacobians: Sequence[Tensor], means: Tensor) -> Peers:
    if importlib.util.find_spec("torchjd") is None:
        print("TorchJD is not installed, so it is left out.")
        return {}
    from torchjd._linalg import compute_gramian  # what its jac_to_grad sums over the parameters

    return {"TorchJD Gramian": lambda: _from_gram(_sum([*map(compute_gramian, jacobians)]), means)}


def compiled_whole(function: Callable[..., Tensor | None], dynamic: bool = False) -> Any:
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 64  # past the limit it would quietly run uncompiled
    return torch.compile(function, dynamic=dynamic, fullgraph=True)


def few_gradient_peers(grads: Sequence[Sequence[Tensor]], compiled: bool) -> Peers:
    count, example = len(grads), grads[0][0]
    flat = [[tensor.flatten() for tensor in gradient] for gradient in grads]
    columns = list(zip(*flat, strict=True))
    means = _class_means(count, example.device)
    buffer = example.new_empty(count, sum(tensor.numel() for tensor in flat[0]))
    pairs = list(itertools.combinations_with_replacement(range(count), 2))
    square = torch.tensor(
        [[pairs.index((min(i, j), max(i, j))) for j in range(count)] for i in range(count)],
        device=example.device,
    )

    def cosine_similarity() -> Tensor:
        vectors = [torch.cat(gradient) for gradient in flat]
        across = itertools.product(vectors[0::2], vectors[1::2])
        return torch.stack([torch.cosine_similarity(a, b, dim=0) for a, b in across]).mean()

    def cat_matmul(rows: Tensor) -> Tensor:
        for gradient, row in zip(flat, rows, strict=True):
            torch.cat(gradient, out=row)
        return _from_gram(rows @ rows.T, means)

    def dot() -> Tensor:
        dots = torch.stack(
            [torch.dot(column[i], column[j]) for column in columns for i, j in pairs]
        )
        return _from_gram(dots.view(len(columns), -1).sum(0, dtype=torch.float32)[square], means)

    def stack_matmul() -> Tensor:
        return _from_gram(_sum([block @ block.T for block in map(torch.stack, columns)]), means)

    def foreach() -> Tensor:
        # There is no _foreach_dot, but norms are fused: a.b = (|a + b|² - |a|² - |b|²) / 2.
        def squared(tensors: Sequence[Tensor]) -> Tensor:
            return torch.stack(torch._foreach_norm(list(tensors), 2, torch.float32)).square().sum()

        own = [squared(gradient) for gradient in flat]
        cosines = [
            (squared(torch._foreach_add(list(flat[i]), list(flat[j]))) - own[i] - own[j])
            / (2 * (own[i] * own[j]).sqrt())
            for i, j in itertools.product(range(0, count, 2), range(1, count, 2))
        ]
        return torch.stack(cosines).mean()

    peers: Peers = {
        USUAL_WAY: cosine_similarity,
        "cat + matmul": lambda: cat_matmul(torch.empty_like(buffer)),
        "cat + matmul, preallocated": lambda: cat_matmul(buffer),
        "per-tensor dot": dot,
        "per-tensor stack + matmul": stack_matmul,
        "_foreach operations": foreach,
        **_torchjd([torch.stack(column) for column in columns], means),
    }
    if compiled:
        # One graph of all tensors takes too long to compile, so graphs of a BERT layer (16
        # tensors) are reused; with many pairs, graphs of one tensor.
        step = 16 if count <= 4 else 1
        groups = [columns[first : first + step] for first in range(0, len(columns), step)]

        def fused_dots(group: Sequence[Sequence[Tensor]]) -> Tensor:
            dots = [(c[i].float() * c[j].float()).sum() for c in group for i, j in pairs]
            return torch.stack(dots).view(len(group), -1).sum(0)

        kernel = compiled_whole(fused_dots)
        peers["torch.compile"] = lambda: _from_gram(_sum([*map(kernel, groups)])[square], means)
    return peers


def many_gradient_peers(stacked: Sequence[Tensor], compiled: bool) -> Peers:
    blocks = [tensor.flatten(1) for tensor in stacked]
    means = _class_means(len(blocks[0]), blocks[0].device)
    buffer = torch.cat(blocks, 1)

    def cat_matmul(out: Tensor | None) -> Tensor:
        rows = torch.cat(blocks, 1, out=out)
        return _from_gram(rows @ rows.T, means)

    def sum_identity(blocks: Sequence[Tensor]) -> Tensor:
        squares = _sum([torch.linalg.vector_norm(block, dim=1).square() for block in blocks])
        weights = means * squares.rsqrt()
        class_sums = torch.cat([weights @ block for block in blocks], 1)
        return torch.dot(class_sums[0], class_sums[1])

    peers: Peers = {
        "cat + matmul": lambda: cat_matmul(None),
        "cat + matmul, preallocated": lambda: cat_matmul(buffer),
        "per-tensor matmul": lambda: _from_gram(_sum([b @ b.T for b in blocks]), means),
        **_torchjd(stacked, means),
        "sum identity": lambda: sum_identity(blocks),
    }
    if compiled:
        kernel = compiled_whole(sum_identity)
        peers["sum identity, torch.compile"] = lambda: kernel(blocks)
    return peers
