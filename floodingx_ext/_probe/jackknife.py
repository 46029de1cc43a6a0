"""The standard error of epoch accordance, by leaving out one batch at a time.

That needs every batch's gradients again at the end. To keep them small, each is folded onto
16,381 values with random signs, which keeps cosines to about 0.01. Only the error is estimated
from these sketches; the value itself is exact.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from floodingx_ext._accordance import Label, index_values
from floodingx_ext._utils import float64_device

_WIDTH = 16381  # a prime, so that the folds never line up with the rows of a weight matrix
_COLUMNS_AT_ONCE = 256


class Sketcher:
    """Folds gradients of the given parameters, all in the same way."""

    def __init__(self, parameters: Sequence[Tensor]):
        generator = torch.Generator().manual_seed(0)
        self._device = float64_device(parameters[0].device)  # where the probe keeps its gradients
        self._sizes = [parameter.numel() for parameter in parameters]
        large = [size for size in self._sizes if size >= _WIDTH]
        self._signs, self._offsets, self._spare = [], [0], list[Tensor]()
        for size in [*large, sum(self._sizes) - sum(large)]:  # the small ones are folded as one
            signs = torch.randint(2, (size // _WIDTH + 1,), generator=generator, device="cpu")
            self._signs.append((2 * signs - 1).to(self._device, torch.float32))
            self._offsets.append((self._offsets[-1] + size) % _WIDTH)

    def __call__(self, gradient: Sequence[Tensor | None]) -> Tensor:
        """Return the folded gradient as a unit vector."""
        total = torch.zeros(2 * _WIDTH, dtype=torch.float32, device=self._device)
        large, small = [], [total[:0]]
        for tensor, size in zip(gradient, self._sizes, strict=True):
            if size >= _WIDTH:
                large.append(tensor)
            else:
                small.append(
                    total.new_zeros(size)
                    if tensor is None
                    else tensor.to_dense().flatten().to(total)
                )
        with torch.autocast(self._device.type, enabled=False):
            for tensor, signs, offset in zip(
                [*large, torch.cat(small)], self._signs, self._offsets, strict=False
            ):
                if tensor is not None:
                    total[offset : offset + _WIDTH] += _fold(tensor.float(), signs).to(total)
        folded = total.view(2, _WIDTH).sum(0).cpu().double()
        length = folded.norm()
        # Allocated one by one, the sketches would fragment the heap to twice their size.
        self._spare = self._spare or list(
            torch.empty(32, _WIDTH, dtype=torch.float32, device="cpu")
        )
        return self._spare.pop().copy_(folded / length if length > 0 else folded)


def _fold(tensor: Tensor, signs: Tensor) -> Tensor:
    """Fold a tensor on its own device, so that only the fold has to travel."""
    signs = signs.to(tensor.device)
    target = signs.new_zeros(_WIDTH)
    if tensor.is_sparse and tensor.sparse_dim() == 1:
        values, width = tensor.values().flatten(), math.prod(tensor.shape[1:])
        places = (
            tensor.indices()[0, :, None] * width + torch.arange(width, device=signs.device)
        ).flatten()
        terms = values * signs[places // _WIDTH]
        return target.index_put_((places % _WIDTH,), terms, accumulate=True)
    flat = tensor.to_dense().reshape(-1)
    folds, rest = divmod(len(flat), _WIDTH)
    if folds:
        target.addmv_(flat[: folds * _WIDTH].view(folds, _WIDTH).T, signs[:folds])
    target[:rest].addcmul_(flat[folds * _WIDTH :], signs[folds])
    return target


def standard_error(
    units: Sequence[Tensor], labels: Sequence[Label], batches: Sequence[int]
) -> float:
    """Return NaN where some batch cannot be left out, as with only two."""
    classes, batch_ids = (
        torch.tensor(index_values(list(ids)), device="cpu") for ids in (labels, batches)
    )

    def sums(values: Tensor, ids: Tensor) -> Tensor:
        return values.new_zeros(int(ids.max()) + 1, *values.shape[1:]).index_add_(0, ids, values)

    def without_each_batch(values: Tensor) -> Tensor:
        partners = values.sum(0) + values
        partners -= sums(values, classes)[classes]
        partners -= sums(values, batch_ids)[batch_ids]
        by_batch = sums(partners.mul_(values).sum(1), batch_ids)
        return by_batch.sum() - 2 * by_batch

    pairs = without_each_batch(torch.ones(len(units), 1, dtype=torch.float64, device="cpu"))
    if (pairs == 0).any():
        return math.nan
    # In slices, since float64 copies of all sketches would take six times their memory.
    slices = (
        slice(start, start + _COLUMNS_AT_ONCE) for start in range(0, _WIDTH, _COLUMNS_AT_ONCE)
    )
    blocks = (torch.stack([unit[columns] for unit in units]).double() for columns in slices)
    estimates = sum(map(without_each_batch, blocks), torch.zeros_like(pairs)) / pairs
    return math.sqrt((len(estimates) - 1) * estimates.var(correction=0).item())
