"""A weight whose gradient is δᵀx, a sum of one outer product for each item. There are two ways.

By parts, the product is taken class by class, which costs no more multiplications, and the parts'
sum replaces torch's own product. By items, no part is formed: the dot product of two items' outer
products is (δ₁·δ₂)(x₁·x₂). That is cheaper for many classes and few items.
"""

import itertools

import torch
from torch import Tensor

from floodingx_ext._monitor.collector import Collector, Key
from floodingx_ext._monitor.precision import multiply, widened
from floodingx_ext._monitor.rows import Layout

_MOST_ITEMS = 2048  # whose products take 64 MB
_ITEMS_PER_BAND_ON_CPU = 192  # bands cover only one triangle of the products, but take more calls
# In multiply-adds, as timed on a CPU: a value of a part, a product of two, and a pair of items.
_COST_OF_A_PART, _COST_OF_A_PRODUCT, _COST_OF_A_PAIR = 30, 3, 80


def prefers_items(name: Key, weight: Tensor, items: int, delta: Tensor, into: Collector) -> bool:
    if items > _MOST_ITEMS or delta.is_mps or into.needs_whole(name):
        return False
    classes, size, height = len(into.labels), weight.numel(), weight.size(0)
    by_parts = size * classes * (_COST_OF_A_PART + _COST_OF_A_PRODUCT * classes / 2)
    by_items = (
        items * (items + _band(items, delta)) / 2 * (height + size // height + _COST_OF_A_PAIR)
    )
    # The items are multiplied in float32 at least, and the parts in the layer's own dtype.
    return by_items * (4 if delta.element_size() < 4 else 1) < by_parts


def _band(items: int, like: Tensor) -> int:
    return min(items, _ITEMS_PER_BAND_ON_CPU) if like.is_cpu else items


def by_items(name: Key, deltas: Tensor, inputs: Tensor, layout: Layout, into: Collector) -> None:
    input_scales, input_bands = into.reused("products", inputs, lambda: _products_of_items(inputs))
    delta_scales, delta_bands = _products_of_items(deltas)
    scales = delta_scales * input_scales
    weights = layout.members(len(deltas), scales) * scales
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
    name: Key, factors: list[tuple[list[Tensor], list[Tensor]]], into: Collector, needs_sum: bool
) -> Tensor | None:
    """The weight holds a matrix for each pair of factors. See ``Collector.sorted_runs``."""
    like, classes = factors[0][0][0], len(into.labels)
    height, width, wide = like.size(2), factors[0][1][0].size(2), widened(like.dtype)
    total = like.new_empty(len(factors) * height, width, dtype=wide) if needs_sum else None
    block = into.block(classes * width, like)
    is_whole = 8 * height * len(factors) <= block or into.needs_whole(name)
    block, whole = height if is_whole else block, []
    for (number, (lefts, rights)), first in itertools.product(
        enumerate(factors), range(0, height, block)
    ):
        shape = classes, min(block, height - first), width
        parts = (
            like.new_empty(shape, dtype=wide)
            if is_whole
            else into.scratch("parts", like, *shape, dtype=wide)
        )
        own = lefts if height <= block else [left[..., first : first + block] for left in lefts]
        pieces = parts.split_with_sizes([left.size(0) for left in own])
        for left, right, piece in zip(own, rights, pieces, strict=True):
            multiply(left.mT, right, piece)
        if total is not None:  # a product with ones is twice as fast as torch.sum
            lines = (
                total
                if len(total) == shape[1]
                else total.narrow(0, number * height + first, shape[1])
            )
            torch.mm(into.ones(parts), parts.flatten(1), out=lines.view(1, -1))
        if is_whole:
            whole.append(parts)
        else:
            into.add_block(name, parts)
    if whole:
        into.add(name, torch.cat(whole, 1) if len(whole) > 1 else whole[0])
    return total
