"""Gradients that the kernels take in parts: those on several devices, and those on MPS.

Gram matrices add up over parameters. MPS has no kernel and no float64, so each part is copied to
the CPU kernel. Elsewhere, each device computes its own part.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._accordance import plain
from floodingx_ext._accordance.backend import Backend
from floodingx_ext._accordance.forms import Gradients
from floodingx_ext._utils import float64_device, to_host

_BYTES_PER_COPY = 1 << 28
_SMALL = 1 << 17


def on_host(checked: Gradients) -> Gradients:
    def copied(row: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        # Joining small tensors saves waits. For a large one, it only adds a copy.
        return tuple(to_host([e.cpu() if e is not None and e.numel() > _SMALL else e for e in row]))

    entries = copied(checked.entries) if checked.stacked else tuple(map(copied, checked.entries))
    return checked._replace(entries=entries)


class InParts:
    """The results lie on the device of the first parameter."""

    def __init__(
        self,
        checked: Gradients,
        devices: list[torch.device],
        backend_for: Callable[[Gradients, torch.device], Backend],
    ):
        self._gradients, self._devices, self._backend_for = checked, devices, backend_for
        self._has_gram = checked.size <= plain.MAX_MATRIX_GRADIENTS
        columns = map(checked.column, range(checked.parameters))
        ends = itertools.accumulate(map(_dense_bytes, columns))
        parts: dict[object, list[int]] = {}
        for parameter, (device, end) in enumerate(zip(devices, ends, strict=True)):
            is_copied = device.type == "mps" and self._has_gram
            parts.setdefault((device, is_copied and end // _BYTES_PER_COPY), []).append(parameter)
        self._parts = list(parts.values())

    def _backend(self, part: list[int]) -> Backend:
        gradients, device = self._gradients.with_parameters(part), self._devices[part[0]]
        if device.type == "mps":
            gradients = on_host(gradients)
        return self._backend_for(gradients, float64_device(device))

    def matrix(self, *, normalised: bool, per_parameter: bool) -> Tensor:
        size, home = self._gradients.size, float64_device(self._devices[0])
        count = self._gradients.parameters if per_parameter else 1
        dots = torch.zeros(count, size, size, dtype=torch.float64, device=home)
        for part in self._parts:
            if any(e is not None for p in part for e in self._gradients.column(p)):
                own = self._backend(part).matrix(normalised=False, per_parameter=per_parameter)
                dots[part if per_parameter else [0]] += own.view(-1, size, size).to(home)
        return self._as_result(plain.cosines_from(dots)) if normalised else dots

    def accordance(self, classes: list[int], batches: list[int]) -> Tensor:
        if len(self._parts) == 1:
            return self._as_result(self._backend(self._parts[0]).accordance(classes, batches))
        if not self._has_gram:
            raise ValueError(
                f"grads holds {len(classes):,} gradients on several devices, but their Gram matrix "
                f"is limited to {plain.MAX_MATRIX_GRADIENTS:,}. Move them to one device."
            )
        dots = self.matrix(normalised=False, per_parameter=False)[0]
        return self._as_result(plain.accordance_from(dots, classes, batches))

    def _as_result(self, cosines: Tensor) -> Tensor:
        return cosines.to(plain.cosine_dtype(self._gradients)).to(self._devices[0])


def _dense_bytes(column: list[Any]) -> int:
    return sum(entry.numel() * entry.element_size() for entry in column if entry is not None)
