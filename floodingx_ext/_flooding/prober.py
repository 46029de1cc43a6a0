"""Readings of accordance during a run: on which batches, and how often."""

import dataclasses
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._flooding.reading import Reading
from floodingx_ext._flooding.running_sums import RunningSums
from floodingx_ext._model import (
    IGNORED,
    LabelField,
    Patterns,
    borrowed,
    labels_of,
    random_state_kept,
    watched_parameters,
)
from floodingx_ext._probe import NoPairError, probe_accordance, try_loss
from floodingx_ext._utils import Group, checked_count, sum_for_model, warn_caller

PROBE_BATCHES = 8


def probe_interval(steps_per_epoch: int, *, least: int = 1, most: float = math.inf) -> int:
    """Return a quarter of an epoch in steps, within the bounds. ``most`` outranks ``least``."""
    return int(max(min(max(steps_per_epoch // 4, least), most), 1))


def usual_interval(batches_per_epoch: int, probe_batches: int, accumulation: int = 1) -> int:
    """Return a quarter of an epoch in steps, and warn if the probes would outweigh the training."""
    interval = probe_interval(batches_per_epoch // accumulation)
    if (probed := min(probe_batches, batches_per_epoch)) > interval * accumulation:
        warn_caller(
            f"With {batches_per_epoch} batches an epoch, a probe of {probed} batches follows every "
            f"{interval * accumulation} of training, so probing will take most of the time until a "
            "level is found. Set probe_every to probe less often, or to accept this."
        )
    return interval


@dataclasses.dataclass(frozen=True)
class ShuffledRows:
    """Batches of a data set, shuffled by their own seed so that training's order is untouched."""

    rows: int
    batch_size: int
    seed: int
    collate: Callable[[list[int]], Any]

    def __iter__(self) -> Iterator[Any]:
        generator = torch.Generator().manual_seed(self.seed)
        order = torch.randperm(self.rows, generator=generator, device="cpu")
        return (self.collate(rows.tolist()) for rows in order.split(self.batch_size))


class Prober:
    """Keeps the first ``count`` of ``batches``, and probes them once in ``interval`` steps."""

    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[[Any], Tensor],
        batches: Iterable[Any],
        count: int,
        interval: int | None,
        group: Group = None,
        parameters: Patterns | None = None,
        labels: LabelField = None,
    ):
        if interval is None:
            if not (length := operator.length_hint(batches)):
                raise ValueError("batches is empty, or has no length and so needs probe_every.")
            interval = usual_interval(length, checked_count(count, "probe_batches", least=2))
        watched = watched_parameters(model, parameters)  # fails now, not at the first probe
        self._watched = None if parameters is None else list(watched)
        self.model, self.loss_fn, self._group, self._labels = model, loss_fn, group, labels
        self.interval = checked_count(interval, "probe_every", least=1)
        count = checked_count(count, "probe_batches", least=2)
        self.batches, sizes = _draw(model, batches, count, labels)
        shares = [size / sizes.total() for size in sizes.values()]
        self._entropy = -sum(share * math.log(share) for share in shares)
        try_loss(model, loss_fn, self.batches, watched, labels)
        self._losses, self._first_loss = RunningSums([0.0]), RunningSums([0.0])

    @property
    def since_probe(self) -> list[float]:
        """The sum of the finite losses since the last reading, their number, and the first loss."""
        (total,), steps = self._losses.read()
        return [total, steps, *self._first_loss.read()[0]]

    @since_probe.setter
    def since_probe(self, values: Sequence[float]) -> None:
        self._losses = RunningSums(values[:1], values[1])
        self._first_loss = RunningSums(values[2:] or [0.0])

    def observe(self, step: int, loss: Tensor) -> Reading | None:
        """Note a step's training loss, and return a reading if one is due. All ranks call this."""
        self._losses.add(loss.reshape(1))
        if step == 1:
            self._first_loss.add(loss.reshape(1))
        if step % self.interval or not self.since_probe[1]:
            return None
        try:
            probe = probe_accordance(
                self.model,
                self.loss_fn,
                self.batches,
                labels=self._labels,
                parameters=self._watched,
            )
            own = [1, probe.accordance, probe.standard_error**2, self._entropy]
        except NoPairError as error:  # no reason to lose the run, or to leave other ranks waiting
            warn_caller(f"The probe at step {step} gave no reading: {error}")
            own = [0, 0, 0, 0]
        ranks, accordance, variance, entropy = sum_for_model(own, self._group, self.model)
        if not ranks:
            return None
        total, steps, first_loss = self.since_probe
        self.since_probe = [0.0, 0, first_loss]
        # The entropy assumes cross-entropy, and the first loss may be that of a bad start.
        guessing_loss = min(entropy / ranks, max(first_loss, total / steps))
        error_bar = None if math.isnan(variance) else math.sqrt(variance) / ranks
        return Reading(step, total / steps, accordance / ranks, error_bar, None, guessing_loss)


def _draw(
    model: torch.nn.Module, batches: Iterable[Any], count: int, labels: LabelField
) -> tuple[list[Any], Counter[Any]]:
    """Also return the number of rows of each class."""
    if isinstance(batches, Iterator):
        raise TypeError(
            "batches is an iterator, which probing would use up. Pass a loader or list."
        )
    with random_state_kept(model.parameters()):
        torch.default_generator.manual_seed(0)  # so that a resumed run probes the same batches
        drawn = list(itertools.islice(borrowed(batches), count))
    classes = Counter(
        label for index, batch in enumerate(drawn) for label in labels_of(batch, index, labels)
    )
    del classes[IGNORED]
    if len(drawn) < 2 or len(classes) < 2:
        raise ValueError(
            f"The first {len(drawn)} of batches hold {len(classes)} classes, but a probe needs two "
            "batches and two classes. Shuffle the rows, or raise probe_batches."
        )
    return drawn, classes
