"""The classes' parts of each known layer's gradient, from its input and its result's gradient.

An item is what a layer treats as a unit, such as a token or an image. It must lie within one row.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._accordance import combine
from floodingx_ext._monitor import outer_products
from floodingx_ext._monitor.collector import Collector, Key
from floodingx_ext._monitor.precision import widened
from floodingx_ext._monitor.rows import Layout
from floodingx_ext._utils import private

Replaced = dict[str, Tensor | None] | None  # by role; None leaves the layer's backward to torch


def _as_matrix(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.ndim == 2 and tensor.size(1) == width else tensor.reshape(-1, width)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class Layer:
    """Adds a bias of shape ``shared`` to items of shape ``item``. Subclasses have a weight too."""

    weight: Any = None
    weight_name: Key = ""  # if it is watched, or made from other tensors
    bias_name: Key = ""
    may_replace = True  # whether the parts' sum may stand in for torch's own backward
    keeps_its_shape = True

    def __init__(self, item: Sequence[int], shared: Sequence[int], input_features: int):
        self.item, self._shared, self.input_features = tuple(item), tuple(shared), input_features
        self.features = math.prod(item)

    @property
    def keys(self) -> list[Key]:
        return [name for name in (self.weight_name, self.bias_name) if name]

    def backward(
        self, delta: Tensor, input: Any, needs: Mapping[str, bool], into: Collector, layout: Layout
    ) -> Replaced:
        bias_parts = weight_grad = None
        into.dtypes.add(delta.dtype)
        if self.bias_name in into.uses:
            bias_parts = self.class_sums(delta, layout)
        if self.weight_name in into.uses:
            # A GradScaler must see float16 overflow in the very steps in which it would anyway.
            may_replace = self.may_replace and delta.dtype != torch.float16
            may_replace &= not needs.get("unwatched")
            may_replace &= bias_parts is not None or "bias" not in needs
            weight_grad = self.split_weight(delta, input, into, layout, may_replace)
        replaced: Replaced = None
        if weight_grad is not None:
            replaced = {
                "weight": weight_grad,
                "bias": None if bias_parts is None else bias_parts.sum(0),
                "input": self.input_grad(delta, input) if needs["input"] else None,
            }
        if bias_parts is not None:
            into.add(self.bias_name, bias_parts)
        return replaced

    def class_sums(self, values: Tensor, layout: Layout) -> Tensor:
        if self._shared == self.item:
            return layout.class_sums(_as_matrix(values, self.features))
        spread = [1 + dim for dim, size in enumerate(self._shared) if size < self.item[dim]]
        values = values.reshape(-1, *self.item).sum(spread, dtype=widened(values.dtype))
        return layout.class_sums(_as_matrix(values, math.prod(self._shared)))

    def split_weight(
        self, delta: Tensor, input: Any, into: Collector, layout: Layout, may_replace: bool
    ) -> Tensor | None:
        """Hand over the weight's parts. Return their sum if that is to replace torch's product."""
        raise NotImplementedError

    def input_grad(self, delta: Tensor, input: Tensor) -> Tensor:
        raise NotImplementedError


class Norm(Layer):
    def __init__(
        self, item: Sequence[int], shared: Sequence[int], normalise: Callable[[Tensor], Tensor]
    ):
        super().__init__(item, shared, math.prod(item))
        self._normalise = normalise

    def split_weight(
        self, delta: Tensor, input: Any, into: Collector, layout: Layout, _: bool
    ) -> None:
        terms = self._normalise(input)
        if terms.dtype != delta.dtype or terms.dtype == torch.float16:
            terms = terms.to(widened(delta.dtype))
        into.dtypes.add(input.dtype)
        into.add(self.weight_name, self.class_sums(terms.mul_(delta), layout))


class Embedding(Layer):
    keeps_its_shape = False

    def __init__(self, ids: Tensor, table: Tensor, padding: int | None):
        super().__init__(table.shape[1:], table.shape[1:], 0)
        self._ids, self._size, self._padding = ids, len(table), padding

    def carry(self, parts: Tensor, into: Collector) -> None:
        """Take the classes' parts of a result that all rows share."""
        ids, size = self._lines(into.needs_whole(self.weight_name))
        parts = self._without_padding(parts.view(len(parts), len(ids), -1))
        table = parts.new_zeros(len(parts), size, self.features)
        into.add(self.weight_name, table.index_add_(1, ids, parts))

    def _lines(self, is_whole: bool) -> tuple[Tensor, int]:
        """Return each id's line in the parts, and how many lines those have."""
        ids = self._ids.flatten()
        if is_whole or self._size <= len(ids):
            return ids, self._size
        # Number the lines in use without `unique`, which would wait for the device.
        return torch.searchsorted(ids.sort().values, ids.contiguous()), len(ids)

    def _without_padding(self, delta: Tensor) -> Tensor:
        if self._padding is None:
            return delta
        return delta.masked_fill(self._ids.reshape(-1, 1) == self._padding % self._size, 0)

    def split_weight(
        self, delta: Tensor, _: Any, into: Collector, layout: Layout, __: bool
    ) -> None:
        is_whole, classes = into.needs_whole(self.weight_name), len(into.labels)
        ids, size = self._lines(is_whole)
        delta = self._without_padding(delta.reshape(len(ids), -1).to(widened(delta.dtype)))
        owners = layout.classes(len(ids), ids.device)
        if is_whole:
            parts = delta.new_zeros(classes * size, self.features)
            parts.index_add_(0, torch.add(ids, owners, alpha=size), delta)
            return into.add(self.weight_name, parts.view(classes, -1))
        words = min(into.most(classes * 16), size)
        for first in range(0, size, words):
            slots = torch.add(ids - first if first else ids, owners, alpha=words)
            if words < size:  # the other words go to a spare line
                slots = slots.where((ids >= first) & (ids < first + words), classes * words)
            for columns in delta.split(into.block(classes * words, delta), 1):
                parts = into.scratch("parts", delta, classes * words + 1, columns.size(1)).zero_()
                parts.index_add_(0, slots, columns)
                into.add_block(self.weight_name, parts[:-1].view(classes, -1))


class Linear(Layer):
    keeps_its_shape = False

    def __init__(self, outputs: int, inputs: int, is_transposed: bool = False):
        super().__init__([outputs], [outputs], inputs)
        self._is_transposed = is_transposed

    def split_weight(
        self, delta: Tensor, input: Any, into: Collector, layout: Layout, may_replace: bool
    ) -> Tensor | None:
        delta, input = _as_matrix(delta, self.features), _as_matrix(input, self.input_features)
        name, input = self.weight_name, _as(input, delta.dtype)
        if outer_products.prefers_items(name, self.weight, delta.size(0), delta, into):
            outer_products.by_items(name, delta, input, layout, into)
            return None
        deltas = into.sorted_runs("deltas", delta, layout)
        inputs = into.reused(layout, input, lambda: into.sorted_runs("inputs", input, layout))
        factors = (inputs, deltas) if self._is_transposed else (deltas, inputs)
        return outer_products.by_parts(name, [factors], into, may_replace)

    def input_grad(self, delta: Tensor, input: Tensor) -> Tensor:
        weight: Tensor = _as(self.weight, delta.dtype)
        return torch.matmul(delta, weight.T if self._is_transposed else weight)


class Experts(Linear):
    """A linear layer for each run of lines. ``ends`` says where each run ends."""

    def __init__(self, outputs: int, inputs: int, is_transposed: bool, ends: Tensor):
        super().__init__(outputs, inputs, is_transposed)
        self._ends = ends

    def split_weight(
        self, delta: Tensor, input: Any, into: Collector, layout: Layout, may_replace: bool
    ) -> Tensor | None:
        lines, classes, count = len(delta), len(into.labels), len(self._ends)
        numbers = torch.arange(lines, dtype=self._ends.dtype, device=delta.device)
        experts = torch.searchsorted(self._ends, numbers, right=True)  # after the last end, none
        keys = torch.add(layout.classes(lines, delta.device), experts, alpha=classes)
        sizes, order = (
            keys.bincount(minlength=(count + 1) * classes).tolist(),
            keys.argsort(stable=True),
        )
        sides = into.sorted("deltas", delta, order), into.sorted("inputs", input, order)
        lefts, rights = (
            own[None].split(sizes, 1) for own in sides[:: -1 if self._is_transposed else 1]
        )
        runs = (slice(first, first + classes) for first in range(0, count * classes, classes))
        factors = [([*lefts[run]], [*rights[run]]) for run in runs]
        total = outer_products.by_parts(self.weight_name, factors, into, may_replace)
        return None if total is None else total.view(self.weight.shape)

    def input_grad(self, delta: Tensor, input: Tensor) -> Tensor:
        weight = self.weight.mT if self._is_transposed else self.weight
        return torch._grouped_mm(delta.contiguous(), weight, self._ends)


class Convolution(Layer):
    _SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    keeps_its_shape = False

    def __init__(self, result: Tensor, input: Tensor):
        item = result.shape[1:]
        super().__init__(item, (item[0], *[1] * (len(item) - 1)), math.prod(input.shape[1:]))
        self._settings = {
            name: private(result.grad_fn, f"_saved_{name}") for name in self._SETTINGS
        }

    @classmethod
    def of(cls, result: Tensor, input: Tensor, weight: Tensor) -> "Convolution | None":
        """Return None if the call did more, as for one image alone or uneven "same" padding."""
        if type(result.grad_fn).__name__ != "ConvolutionBackward0":
            return None
        layer = cls(result, input)
        stride, padding, dilation, transposed, *_ = layer._settings.values()
        lengths = zip(input.shape[2:], weight.shape[2:], stride, padding, dilation, strict=False)
        expected = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in lengths]
        return layer if transposed or expected == list(result.shape[2:]) else None

    def _torch_backward(
        self, delta: Tensor, input: Tensor, weight: Tensor, wanted: int, groups: int | None = None
    ) -> Tensor:
        mask = [wanted == 0, wanted == 1, False]
        *settings, all_groups = self._settings.values()
        grads: Sequence[Tensor] = torch.ops.aten.convolution_backward.default(
            delta, input.to(delta.dtype), weight, None, *settings, groups or all_groups, mask
        )
        return grads[wanted]

    def _weight_grad(self, delta: Tensor, input: Tensor, weight: Tensor, groups: int) -> Tensor:
        if not (count := len(delta)):
            return torch.zeros_like(weight)
        if not (delta.is_cuda and torch.backends.cudnn.benchmark):
            return self._torch_backward(delta, input, weight, 1, groups)
        # cuDNN tunes itself anew for each batch size, so it is shown only powers of two.
        sizes = [1 << bit for bit in range(count.bit_length()) if count >> bit & 1]
        pieces = zip(delta.split(sizes), input.split(sizes), strict=True)
        grads = (self._torch_backward(d, x, weight, 1, groups) for d, x in pieces)
        return functools.reduce(Tensor.add_, grads)

    def split_weight(
        self, delta: Tensor, input: Any, into: Collector, layout: Layout, may_replace: bool
    ) -> Tensor | None:
        name, settings, places = self.weight_name, self._settings, math.prod(self.item[1:])
        items = len(delta) * places
        is_linear = delta.ndim == 4 and settings["groups"] == 1 and not settings["transposed"]
        if is_linear and outer_products.prefers_items(name, self.weight, items, delta, into):
            spacing = {key: settings[key] for key in ("dilation", "padding", "stride")}
            patches = F.unfold(input, self.weight.shape[2:], **spacing)
            deltas, inputs = (side.mT.flatten(0, 1) for side in (delta.flatten(2), patches))
            outer_products.by_items(name, deltas, inputs, layout.in_values(places), into)
            return None
        sizes = [count * len(delta) // layout.rows.distinct for count in layout.rows.counts]
        order = layout.order(len(delta), delta.device)
        wide, sums = widened(delta.dtype), []
        deltas = _as(into.sorted("deltas", delta, order), wide)
        inputs = _as(_as(into.sorted("inputs", input, order), delta.dtype), wide)
        for block in self._blocks(deltas, inputs, _as(self.weight, wide), into):
            own_deltas, own_inputs, weight, groups = block
            pieces = zip(own_deltas.split(sizes), own_inputs.split(sizes), strict=True)
            parts = [self._weight_grad(d, x, weight, groups) for d, x in pieces]
            if into.needs_whole(name):
                into.add(name, torch.stack(parts))
            else:
                into.add_block(name, parts)
            sums += [combine(parts, [1] * len(parts))] if may_replace else []
            del parts  # before the next ones are made
        return torch.cat(sums) if len(sums) > 1 else next(iter(sums), None)

    def _blocks(
        self, deltas: Tensor, inputs: Tensor, weight: Tensor, into: Collector
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
        """Cut the layer into narrower ones along the weight's first dimension, if it is large."""
        groups, classes = self._settings["groups"], len(into.labels)
        units = groups if groups > 1 else len(weight)  # a group is never cut
        count = into.most(classes * weight.numel() // units)
        if count >= units or into.needs_whole(self.weight_name):
            yield deltas, inputs, weight, groups
            return
        for first in range(0, units, count):
            length = min(count, units - first)

            def cut(side: Tensor, dim: int, first: int = first, length: int = length) -> Tensor:
                size = side.size(dim) // units
                return side.narrow(dim, first * size, length * size)

            is_transposed = self._settings["transposed"]
            yield (
                cut(deltas, 1) if groups > 1 or not is_transposed else deltas,
                cut(inputs, 1) if groups > 1 or is_transposed else inputs,
                cut(weight, 0),
                length if groups > 1 else 1,
            )

    def input_grad(self, delta: Tensor, input: Tensor) -> Tensor:
        return self._torch_backward(delta, input, self.weight.to(delta.dtype), wanted=0)
