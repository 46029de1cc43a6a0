"""The steps since the last report, whose dot products stay on the device until then."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from floodingx_ext._accordance import Label, cosines_from
from floodingx_ext._model import IGNORED
from floodingx_ext._monitor.check import Check
from floodingx_ext._monitor.denoising import Denoiser, Pairs
from floodingx_ext._monitor.products import Titles, unscaled
from floodingx_ext._utils import to_host

_MOST_UNREAD_BYTES = 8 << 20
_LEAST_BYTES = 512  # that a GPU's allocator gives a tensor


class _Unread(NamedTuple):
    labels: list[Label]
    products: list[tuple[Titles, Tensor]]
    checks: list[Check]
    counts: list[int] | None  # if the matrices are those of halves, the rows of each
    loss_scales: list[Tensor]  # a GradScaler's, or none

    def tensors(self) -> list[Tensor]:
        failures = [check.failures for check in self.checks]
        return [dots for _, dots in self.products] + failures + self.loss_scales


class _Mean:
    """Welford's running mean and variance."""

    count, value, _squares = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        change = value - self.value
        self.count += 1
        self.value += change / self.count
        self._squares += change * (value - self.value)

    @property
    def standard_error(self) -> float:
        return math.sqrt(self._squares / (self.count - 1) / self.count)


class Readings:
    def __init__(self, with_pairs: bool, denoises: bool):
        self.skipped = 0
        self._denoiser = Denoiser() if denoises else None
        self._with_pairs = with_pairs
        self._unread: list[_Unread] = []
        self._unread_bytes = 0
        self._failure: ValueError | None = None
        self._whole = _Mean()
        self._groups: dict[str, _Mean] = defaultdict(_Mean)
        self._norms: dict[Label, _Mean] = defaultdict(_Mean)
        self._pairs: dict[Label, dict[Label, _Mean]] = defaultdict(lambda: defaultdict(_Mean))

    def add(
        self,
        labels: list[Label],
        products: list[tuple[Titles, Tensor]],
        checks: list[Check],
        counts: list[int] | None,
        loss_scale: Tensor | None,
    ) -> None:
        products = products if len({*labels} - {IGNORED}) > 1 else []
        scales = (
            [loss_scale.to(products[0][1].dtype)] if products and loss_scale is not None else []
        )
        step = _Unread(labels, products, checks, counts, scales)
        self._unread.append(step)
        self._unread_bytes += sum(max(own.nbytes, _LEAST_BYTES) for own in step.tensors())
        self._unread_bytes += _LEAST_BYTES
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self._read()

    def raise_failure(self) -> None:
        """Raise the first failed check's error, once. The other steps stay to be reported."""
        self._read()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def metrics(self, titles: Sequence[str]) -> dict[str, float]:
        self._read()
        metrics = {"accordance": self._whole.value} if self._whole.count else {}
        if self._whole.count > 1:
            metrics["standard_error"] = self._whole.standard_error
        metrics |= {"measured_steps": self._whole.count, "skipped_steps": self.skipped}
        metrics |= self._denoiser.metrics() if self._denoiser else {}
        measured = (title for title in titles if title in self._groups)
        return metrics | {f"accordance/{title}": self._groups[title].value for title in measured}

    def class_norms(self) -> dict[Label, float]:
        return {label: self._norms[label].value for label in sorted(self._norms)}

    def class_pairs(self) -> tuple[Pairs, Pairs | None]:
        """Also return the standard errors, if the pairs are denoised."""
        self._read()
        if self._denoiser:
            return self._denoiser.class_pairs()
        labels = sorted(self._pairs)
        return {
            one: {other: own[other].value if other in own else math.nan for other in labels}
            for one, own in sorted(self._pairs.items())
        }, None

    def _read(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        on_host: Any = iter(to_host([tensor for step in unread for tensor in step.tensors()]))
        for labels, products, checks, counts, scales in unread:
            kept = [place for place, label in enumerate(labels) if label != IGNORED]
            totals: dict[str | None, Tensor] = {}
            for (titles, _), dots in zip(products, on_host, strict=False):
                dots = unscaled(dots)
                for title in (None, *titles):
                    totals[title] = totals[title] + dots if title in totals else dots
            failed = [pair for pair in zip(checks, on_host, strict=False) if pair[1].any()]
            scale = next(on_host).item() if scales else 1
            for check, failures in failed:
                self._failure = self._failure or check.error(failures)
            if failed or not totals:
                self.skipped += 1
                continue
            grams = torch.stack(list(totals.values()))[:, kept][:, :, kept] / scale**2
            labels = [labels[place] for place in kept]
            classes, by_class = _joined(labels, grams) if counts else (labels, grams)
            if not (cosines := cosines_from(by_class)).isfinite().all():
                self.skipped += 1
                continue
            self._add_step(classes, list(totals), cosines)
            for label, square in zip(classes, by_class[0].diagonal().tolist(), strict=True):
                self._norms[label].add(math.sqrt(max(square, 0)))
            if self._denoiser and counts:
                self._denoiser.add(labels, [counts[place] for place in kept], grams[0])

    def _add_step(self, labels: list[Label], titles: list[str | None], cosines: Tensor) -> None:
        means = cosines.triu(1).sum((1, 2)) / math.comb(len(labels), 2)
        for title, mean in zip(titles, means.tolist(), strict=True):
            (self._whole if title is None else self._groups[title]).add(mean)
        if self._with_pairs:
            for one, row in zip(labels, cosines[0].tolist(), strict=True):
                for other, cosine in zip(labels, row, strict=True):
                    self._pairs[one][other].add(cosine)


def _joined(labels: list[Label], grams: Tensor) -> tuple[list[Label], Tensor]:
    """Turn the products of halves into those of their classes."""
    classes = sorted(set(labels))
    members = grams.new_tensor([[label == own for label in labels] for own in classes])
    return classes, members @ grams @ members.T
