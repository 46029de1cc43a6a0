"""What the backward passes of one optimizer step have given: dot products, or whole gradients."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from floodingx_ext._accordance import Label
from floodingx_ext._model import IGNORED
from floodingx_ext._monitor.check import Check
from floodingx_ext._monitor.products import Products, Titles, filled
from floodingx_ext._monitor.rows import Batch
from floodingx_ext._utils import available_bytes, describe_bytes, to_device

_BYTES_WORTH_A_CHECK = 256 << 20


class Step:
    """If it ``holds``, it adds up each class's gradient, so that further passes can join it."""

    def __init__(self, parameters: Mapping[str, Tensor], titles: Mapping[str, Titles], holds: bool):
        self.parameters, self.titles, self.holds = parameters, titles, holds
        self.passes = 0
        self.labels: list[Label] = []  # in the order of the matrices
        self.checks: list[Check] = []
        self.batches: set[Batch] = set()
        self._products = Products(titles)
        self._held: dict[Label, dict[str, Tensor | None]] = {}
        self._checks_applied = 0
        self.loss_scale: Tensor | None = None  # a GradScaler's

    def counts(self) -> list[int]:
        """Return how many rows each of :attr:`labels` has."""
        counts: Counter[Label] = Counter()
        for rows in self.batches:
            counts.update(rows.sizes)
        return [counts[label] for label in self.labels]

    def check_room(self, labels: list[Label], whole: Collection[str]) -> None:
        """``whole`` names the parameters for which every class's gradient will exist at once."""
        needed = self.parameters if self.holds else whole
        _check_room([self.parameters[name] for name in needed], len({*labels} - {*self._held}))

    def add_pass(self, labels: list[Label], products: Products, checks: list[Check]) -> None:
        self.passes += 1
        self.labels, self._products = labels, products
        self.checks += checks

    def hold(
        self,
        name: str,
        labels: Sequence[Label],
        parts: Sequence[Tensor | None] | Tensor,
        sign: Tensor | None,
    ) -> None:
        parameter = self.parameters[name]
        for label, part in zip(labels, parts, strict=True):
            if label != IGNORED and part is not None:
                if label not in self._held:
                    self._held[label] = dict.fromkeys(self.parameters)
                part = part.to_dense().reshape(parameter.shape).to(parameter.dtype)
                part = part if sign is None else part * to_device(sign, part.device)
                before = self._held[label][name]
                self._held[label][name] = part if before is None else before + part

    def gradients(self) -> dict[Label, dict[str, Tensor | None]]:
        """Those of a step that has failed a check are NaN, which needs no wait for the device."""
        for check in self.checks[self._checks_applied :]:
            if check.failures.is_cpu and not check.failures.any():
                continue
            factor = torch.where(check.failures.any(), torch.nan, 1.0)
            for gradient in self._held.values():
                present = ((name, part) for name, part in gradient.items() if part is not None)
                gradient.update({n: p * to_device(factor, p.device) for n, p in present})
        self._checks_applied = len(self.checks)
        return dict(sorted(self._held.items()))

    def products(self) -> list[tuple[Titles, Tensor]]:
        if self.passes > 1:
            held = dict(sorted(self._held.items()))
            self.labels, self._products = list(held), Products(self.titles)
            columns = {name: [own[name] for own in held.values()] for name in self.parameters}
            self._products.multiply(filled(columns))
        return self._products.by_group()


def _check_room(parameters: Sequence[Tensor], classes: int) -> None:
    needs: dict[torch.device, int] = defaultdict(int)
    for parameter in parameters:
        needs[parameter.device] += classes * parameter.nbytes
    for device, needed in needs.items():
        free = available_bytes(device) if needed > _BYTES_WORTH_A_CHECK else None
        if free is not None and free < needed:
            raise MemoryError(
                f"This step needs a gradient for each of {classes} classes at once, which takes "
                f"{describe_bytes(needed)}, but {device} has {describe_bytes(free)} free. That "
                "comes from keep_gradients, gradient accumulation, tied weights or masked passes. "
                "Watch fewer parameters with parameters=, or use fewer classes."
            )
