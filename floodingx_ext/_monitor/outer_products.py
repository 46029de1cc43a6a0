"""A weight whose gradient is δᵀx, a sum of one outer product for each item. There are two ways.

By parts, the product is taken class by class, which costs no more multiplications, and the parts'
sum replaces torch's own product. By items, no part is formed: the dot product of two items' outer
products is (δ₁·δ₂)(x₁·x₂). That is cheaper for many classes and few items.
"""

import torch
from torch import Tensor

from floodingx_ext._monitor.collector import Collector
from floodingx_ext._monitor.precision import multiply, widened

_MOST_ITEMS = 2048  # whose products take 64 MB
_ITEMS_PER_BAND_ON_CPU = 192  # bands cover only one triangle of the products, but take more calls
# In multiply-adds, as timed on a CPU: a value of a part, a product of two, and a pair of items.
_COST_OF_A_PART, _COST_OF_A_PRODUCT, _COST_OF_A_PAIR = 30, 3, 80


def prefers_items(name: str, weight: Tensor, items: int, delta: Tensor, into: Collector) -> bool:
    if items > _MOST_ITEMS or delta.is_mps or into.needs_whole(name):
        return False
    classes, size, height = len(into.rows.labels), weight.numel(), weight.size(0)
    by_parts = size * classes * (_COST_OF_A_PART + _COST_OF_A_PRODUCT * classes / 2)
    by_items = (
        items * (items + _band(items, delta)) / 2 * (height + size // height + _COST_OF_A_PAIR)
    )
    # The items are multiplied in float32 at least, and the parts in the layer's own dtype.
    return by_items * (4 if delta.element_size() < 4 else 1) < by_parts


def _band(items: int, like: Tensor) -> int:
    return min(items, _ITEMS_PER_BAND_ON_CPU) if like.is_cpu else items


def by_items(name: str, deltas: Tensor, inputs: Tensor, stride: int, into: Collector) -> None:
    input_scales, input_bands = into.reused("products", inputs, lambda: _products_of_items(inputs))
    delta_scales, delta_bands = _products_of_items(deltas)
    scales = delta_scales * input_scales
    weights = into.rows.members(len(deltas), stride, scales) * scales
    half = scales.new_zeros(len(weights), len(weights))
    for band, other in zip(delta_bands, input_bands, strict=True):
        end = band.size(1)
        first = end - len(band)
        band.mul_(other)[:, first:] *= 0.5  # these pairs stand in both triangles
        half.addmm_(weights[:, first:end], band.double() @ weights[:, :end].T)
    into.add_dots(name, half + half.T)


def _products_of_items(items: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Each item is scaled, or the squares of a well-fitted row's gradient would underflow."""
    items = items.to(widened(items.dtype))
    scales = torch.maximum(items.amax(1, keepdim=True), -items.amin(1, keepdim=True))
    scales.clamp_(min=torch.finfo(items.dtype).tiny)
    items, step = items / scales, _band(len(items), items)
    firsts = range(0, len(items), step)
    return scales.double().T, [items[i : i + step] @ items[: i + step].T for i in firsts]


def by_parts(
    name: str, lefts: list[Tensor], rights: list[Tensor], into: Collector, needs_sum: bool
) -> Tensor | None:
    """The factors are those of ``Collector.sorted_runs``."""
    like, classes = lefts[0], len(into.rows.labels)
    height, width = like.size(2), rights[0].size(2)
    wide = widened(like.dtype)
    total = like.new_empty(height, width, dtype=wide) if needs_sum else None
    block = into.block(classes * width, like)
    if 8 * height <= block or into.needs_whole(name):
        parts = like.new_empty(classes, height, width, dtype=wide)
        into.add(name, _multiplied(lefts, rights, parts, total, into))
        return total
    for first in range(0, height, block):
        lines = slice(first, first + block)
        parts = into.scratch("parts", like, classes, min(block, height - first), width, dtype=wide)
        own = lefts if height <= block else [left[..., lines] for left in lefts]
        _multiplied(own, rights, parts, None if total is None else total[lines], into)
        into.add_block(name, parts)
    return total


def _multiplied(
    lefts: list[Tensor], rights: list[Tensor], parts: Tensor, total: Tensor | None, into: Collector
) -> Tensor:
    for left, right, own in zip(lefts, rights, parts.split_with_sizes(into.rows.runs), strict=True):
        multiply(left.mT, right, own)
    if total is not None:  # a product with ones is twice as fast as torch.sum
        torch.mm(into.rows.ones(parts), parts.flatten(1), out=total.view(1, -1))
    return parts
