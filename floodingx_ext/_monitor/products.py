"""The dot products between the classes' parts, by group and by parameter, on their devices."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor

from floodingx_ext._accordance import gram
from floodingx_ext._utils import to_device

Titles: TypeAlias = tuple[str, ...]  # the groups that a parameter belongs to
Parts: TypeAlias = Sequence[Tensor] | Tensor  # one for each class

_MOST_LOOSE_VALUES = 1 << 20


class Products:
    """``titles`` has an entry for every watched parameter."""

    def __init__(self, titles: Mapping[str, Titles]):
        self._titles = titles
        # Matrices wait here, so that a few calls add up many of them.
        self._loose: dict[torch.device, tuple[list[str], list[Tensor]]] = {}
        self._loose_values = 0
        self._dots: dict[torch.device, Tensor] = {}
        self._sizes: dict[torch.device, Tensor] = {}
        self._present: dict[Titles, None] = {}
        self._scaled: list[tuple[Titles, Tensor]] = []

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(zip(self._titles, itertools.count()))

    @functools.cached_property
    def _groups(self) -> dict[Titles, int]:
        return dict(zip(dict.fromkeys(self._titles.values()), itertools.count()))

    def multiply(self, parts: Mapping[str, Parts]) -> None:
        """Add the dot products of the classes' parts, which come in the order of the labels."""
        together: dict[tuple[torch.device, bool], list[str]] = defaultdict(list)
        for name, own in parts.items():
            first = own[0] if isinstance(own, (list, tuple)) else cast(Tensor, own)
            together[first.device, first is own].append(name)
        for (device, is_stacked), names in together.items():
            if device.type == "mps":
                for name in names:
                    self._add_scaled(name, parts[name])
                continue
            count = max(_MOST_LOOSE_VALUES // len(parts[names[0]]) ** 2, 1)
            for start in range(0, len(names), count):
                chosen = {name: parts[name] for name in names[start : start + count]}
                grads: Any = chosen if is_stacked else list(zip(*chosen.values(), strict=True))
                self.add_dots(list(chosen), gram(grads, per_parameter=True))

    def add_dots(self, names: list[str], dots: Tensor) -> None:
        own_names, matrices = self._loose.setdefault(dots.device, ([], []))
        own_names += names
        matrices.append(dots)
        self._loose_values += dots.numel()
        if self._loose_values > _MOST_LOOSE_VALUES:
            self._add_up()

    def by_group(self) -> list[tuple[Titles, Tensor]]:
        """Return matrices that add up to the Gram matrix of each group."""
        self._add_up()
        present = [(titles, self._groups[titles]) for titles in self._present]
        return self._scaled or [(t, dots[i]) for dots in self._dots.values() for t, i in present]

    def sizes(self) -> dict[torch.device, Tensor]:
        """Return for each parameter the square of its parts' sum, and the sum of their squares."""
        self._add_up()
        return self._sizes

    def _add_up(self) -> None:
        for device, (names, matrices) in self._loose.items():
            dots = torch.cat(matrices)
            if device not in self._dots:
                self._dots[device] = dots.new_zeros(len(self._groups), *dots.shape[1:])
                self._sizes[device] = dots.new_zeros(len(self._titles), 2)
            titles = [self._titles[name] for name in names]
            self._present |= dict.fromkeys(titles)
            groups = _on_device(tuple(self._groups[own] for own in titles), device)
            numbers = _on_device(tuple(self._numbers[name] for name in names), device)
            sizes = torch.stack([dots.sum((1, 2)), dots.diagonal(dim1=1, dim2=2).sum(1)], 1)
            self._dots[device].index_add_(0, groups, dots)
            self._sizes[device].index_add_(0, numbers, sizes)
        self._loose, self._loose_values = {}, 0

    def _add_scaled(self, name: str, parts: Parts) -> None:
        """Keep the float32 products of the scaled parts, with the scales as a further row.

        MPS has no float64 and no kernel of ours, so ``gram`` would copy every part to the host.
        """
        stacked = parts if isinstance(parts, Tensor) else torch.stack([p.to_dense() for p in parts])
        flat = stacked.reshape(len(stacked), -1).float()
        scales = flat.abs().amax(1).clamp(min=torch.finfo(flat.dtype).tiny)
        flat = flat / scales[:, None]
        dots = flat @ flat.T
        self._scaled.append((self._titles[name], torch.cat([dots, scales[None]])))
        self.add_dots([name], (dots * scales * scales[:, None])[None])


@functools.lru_cache(maxsize=64)
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """These are the same in most steps, so they are uploaded once."""
    return to_device(torch.tensor(numbers, device="cpu"), device)


def unscaled(dots: Tensor) -> Tensor:
    """Return a matrix of ``Products.by_group`` in float64, once it is on the host."""
    dots = dots.double()
    return dots if dots.size(0) == dots.size(1) else dots[:-1] * dots[-1] * dots[-1][:, None]


def filled(columns: Mapping[str, Sequence[Tensor | None]]) -> dict[str, list[Tensor]]:
    """Leave out the parameters that no class reaches, and give the others zeros for None."""
    complete = {}
    for name, parts in columns.items():
        if present := [part for part in parts if part is not None]:
            parts = [torch.zeros_like(present[0]) if part is None else part for part in parts]
            complete[name] = [torch.view_as_real(p) if p.is_complex() else p for p in parts]
    return complete
