"""Takes the classes' parts of one backward pass, layer by layer, and keeps their dot products."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from floodingx_ext._accordance import Label
from floodingx_ext._monitor.graph import Place
from floodingx_ext._monitor.products import Products
from floodingx_ext._monitor.rows import Layout

Key: TypeAlias = str | Place  # a parameter's name, or the place of a tensor that all rows share

# On a CPU, a block of parts should stay in the cache. On a GPU, there should be few calls.
_BLOCK_BYTES_ON_CPU, _BLOCK_BYTES = 16 << 20, 32 << 20
_MOST_BYTES = 128 << 20

_Made = TypeVar("_Made")


def _block_bytes(like: Tensor) -> int:
    return _BLOCK_BYTES_ON_CPU if like.is_cpu else _BLOCK_BYTES


class Collector:
    """``uses`` counts the taps and nodes that each tensor of the fast way expects its parts from.

    ``hold`` takes each parameter's parts, if the step needs them whole.
    """

    def __init__(
        self,
        labels: list[Label],
        uses: Mapping[Key, int],
        products: Products,
        hold: Callable[[str, Tensor], None] | None,
    ):
        self.labels, self.uses, self._products, self._hold = labels, uses, products, hold
        self.dtypes: set[torch.dtype] = set()  # of the layers
        self._left = dict(uses)
        self._partial: dict[Key, Tensor] = {}
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._scratch: dict[object, Tensor] = {}
        self._views: dict[object, Any] = {}  # of the scratch memory; making them costs the host
        self._recent: dict[object, tuple[Tensor, Any]] = {}
        self._lock = threading.Lock()  # autograd has a thread for each device
        self.is_paused = False  # for a pass that a hook or a Function starts inside the loop's

    def run(self, work: Callable[..., _Made], *args: Any) -> _Made | None:
        """Do some work of the monitor's inside the backward pass."""
        if self.is_paused:
            return None
        with self._lock, torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            return work(*args)

    def needs_whole(self, key: Key) -> bool:
        """Return whether the parts must be added to others before any product is taken."""
        return self._hold is not None or self.uses[key] > 1 or not isinstance(key, str)

    def add(self, key: Key, parts: Tensor) -> None:
        """Take what one use of a tensor gives each class. ``parts`` is ours to keep."""
        if key in self._partial:
            parts = self._partial.pop(key).add_(parts.reshape(len(parts), -1))
        if isinstance(key, str):
            self._left[key] -= 1
            if not self._left[key]:
                return self._complete(key, parts)
        wide = torch.promote_types(parts.dtype, torch.float32)
        self._partial[key] = parts.reshape(len(parts), -1).to(wide)

    def take(self, place: Place) -> Tensor | None:
        return self._partial.pop(place, None)

    def _complete(self, name: str, parts: Tensor) -> None:
        if self._hold is not None:
            self._hold(name, parts)
        self._pending[name] = parts  # small ones share a call of the kernel
        self._pending_bytes += parts.nbytes
        if self._pending_bytes > _block_bytes(parts) // 4:
            self._flush()

    def _flush(self) -> None:
        self._products.multiply(self._pending)
        self._pending, self._pending_bytes = {}, 0

    def finish(self) -> None:
        """A tap that received no gradient has left its parameter's parts open."""
        for key, parts in self._partial.items():
            if isinstance(key, str):
                self._complete(key, parts)
        self._flush()

    def block(self, values: int, like: Tensor) -> int:
        """Return how many lines of ``values`` each make one block of parts."""
        line = values * max(like.element_size(), 4)
        lines = max(_block_bytes(like) // line // 16, 1) * 16
        return max(min(lines, _MOST_BYTES // line), 1)

    def most(self, values: int) -> int:
        """Return how many lines of ``values`` each may exist at once."""
        return max(_MOST_BYTES // (4 * values), 1)

    def scratch(self, title: str, like: Tensor, *shape: int, dtype: Any = None) -> Tensor:
        """Return memory that the next call with this title gets again, and finds in the cache."""
        key = title, like.device, dtype or like.dtype
        if (view := self._views.get((key, shape))) is not None:
            return cast(Tensor, view)
        size = math.prod(shape)
        if key not in self._scratch or self._scratch[key].numel() < size:
            self._views.clear()
            self._scratch.pop(key, None)  # first, so that the two are never held together
            self._scratch[key] = like.new_empty(size, dtype=dtype)
        self._views[key, shape] = made = self._scratch[key][:size].view(shape)
        return made

    def ones(self, like: Tensor) -> Tensor:
        """Return the [1, classes] matrix that adds up the classes."""
        if (key := ("ones", like.device, like.dtype)) not in self._scratch:
            self._scratch[key] = like.new_ones(1, len(self.labels))
        return self._scratch[key]

    def add_block(self, name: Key, parts: Tensor | list[Tensor]) -> None:
        """Take the parts of some values of a parameter that has no other use."""
        self._products.multiply({cast(str, name): parts})

    def add_dots(self, name: Key, dots: Tensor) -> None:
        self._products.add_dots([cast(str, name)], dots[None])

    def sorted(self, title: str, items: Tensor, order: Tensor) -> Tensor:
        """Return the items in this order, in the scratch memory of ``title``."""
        if title == "inputs":
            self._recent.clear()
        return torch.index_select(items, 0, order, out=self.scratch(title, items, *items.shape))

    def sorted_runs(self, title: str, items: Tensor, layout: Layout) -> list[Tensor]:
        """Return a [classes, items, width] tensor for each run of classes of equal size."""
        (count, width), rows = items.shape, layout.rows
        ordered = self.sorted(title, items, layout.order(count, items.device))
        if (runs := self._views.get((id(ordered), rows))) is None:
            shapes = [(length, size * count // rows.distinct) for length, size in rows.runs]
            pieces = zip(ordered.split_with_sizes([*map(math.prod, shapes)]), shapes, strict=True)
            runs = self._views[id(ordered), rows] = [own.view(*at, width) for own, at in pieces]
        return cast(list[Tensor], runs)

    def reused(self, purpose: object, input: Tensor, make: Callable[[], _Made]) -> _Made:
        """Queries, keys and values have one input, and follow each other in the backward pass."""
        key = purpose, input.data_ptr(), input.shape, input.stride(), input.dtype, input.device
        if key not in self._recent:
            self._recent.clear()
            self._recent[key] = input, make()  # holding the input keeps its address taken
        made: _Made = self._recent[key][1]
        return made
