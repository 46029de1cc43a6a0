"""The standard error of epoch accordance, by leaving out one batch at a time.

That needs every batch's gradients again at the end. To keep them small, each is folded onto
16,381 values with random signs, which keeps cosines to about 0.01. Only the error is estimated
from these sketches; the value itself is exact.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from floodingx_ext._accordance import Label, index_values

_WIDTH = 16381  # a prime, so that the folds never line up with the rows of a weight matrix


def sketch(gradient: Mapping[str, Tensor | None], sizes: Mapping[str, int]) -> Tensor:
    """Return the folded gradient as a unit vector. Equal ``sizes`` give the same folding."""
    generator = torch.Generator().manual_seed(0)
    parts, offset = [], 0
    for name, size in sizes.items():
        folds = size // _WIDTH
        signs = torch.randint(2, (folds + 1,), generator=generator, device="cpu") * 2.0 - 1
        if (tensor := gradient[name]) is not None:
            flat = tensor.to_dense().reshape(-1).float()
            signs = signs.to(flat)
            with torch.autocast(flat.device.type, enabled=False):
                part = signs[:folds] @ flat[: folds * _WIDTH].view(folds, _WIDTH)
            part[: size % _WIDTH] += signs[folds] * flat[folds * _WIDTH :]
            parts.append(part.roll(offset))  # so that small tensors do not pile up at the start
        offset = (offset + size) % _WIDTH
    total = torch.stack(parts).sum(0).cpu().double()
    length = total.norm()
    return (total / length if length > 0 else total).float()


def standard_error(
    units: Sequence[Tensor], labels: Sequence[Label], batches: Sequence[int]
) -> float:
    """Return NaN where some batch cannot be left out, as with only two."""
    rows = torch.stack(list(units)).double()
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

    pairs = without_each_batch(rows.new_ones(len(rows), 1))
    if (pairs == 0).any():
        return math.nan
    estimates = without_each_batch(rows) / pairs
    return math.sqrt((len(estimates) - 1) * estimates.var(correction=0).item())
