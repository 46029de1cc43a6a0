"""A weight whose gradient is δᵀx, a sum of one outer product for each item. There are two ways.

By parts, the product is taken class by class, which costs no more multiplications, and the parts'
sum replaces torch's own product. By items, no part is formed: the dot product of two items' outer
products is (δ₁·δ₂)(x₁·x₂). That is cheaper for many classes and few items.
"""

import torch
from torch import Tensor

from floodingx_ext._monitor.collector import Collector, Key
from floodingx_ext._monitor.precision import multiply, widened
from floodingx_ext._monitor.rows import Layout

Factors = tuple[list[Tensor], list[Tensor]]  # the left and right ones, as by Collector.sorted_runs

_FEW_VALUES = 1 << 14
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


def by_parts(name: Key, factors: list[Factors], into: Collector, needs_sum: bool) -> Tensor | None:
    """The weight is a stack of one matrix for each of ``factors``."""
    (like, *_), (right, *_) = factors[0]
    classes, height, width = len(into.labels), like.size(2), right.size(2)
    wide, lines = widened(like.dtype), len(factors) * height
    total = like.new_empty(lines, width, dtype=wide) if needs_sum else None
    block = into.block(classes * width, like)
    if 8 * lines <= block or into.needs_whole(name):
        stack = [
            _multiplied(*own, like.new_empty(classes, height, width, dtype=wide)) for own in factors
        ]
        parts = torch.cat(stack, 1) if len(stack) > 1 else stack[0]
        if total is not None:
            _add_up(parts, total, into)
        into.add(name, parts)
        return total
    for number, (lefts, rights) in enumerate(factors):
        for first in range(0, height, block):
            count = min(block, height - first)
            own = lefts if count == height else [left.narrow(2, first, count) for left in lefts]
            parts = _multiplied(
                own, rights, into.scratch("parts", like, classes, count, width, dtype=wide)
            )
            if total is not None:
                _add_up(parts, total.narrow(0, number * height + first, count), into)
            into.add_block(name, parts)
    return total


def _multiplied(lefts: list[Tensor], rights: list[Tensor], parts: Tensor) -> Tensor:
    pieces = parts.split_with_sizes([own.size(0) for own in lefts]) if len(lefts) > 1 else [parts]
    for left, right, own in zip(lefts, rights, pieces, strict=True):
        multiply(left.mT, right, own)
    return parts


def _add_up(parts: Tensor, total: Tensor, into: Collector) -> None:
    """On a CPU, a product with ones is twice as fast as ``torch.sum``, but takes more calls."""
    if parts.is_cpu and total.numel() > _FEW_VALUES:
        torch.mm(into.ones(parts), parts.flatten(1), out=total.view(1, -1))
    else:
        torch.sum(parts, 0, out=total)
