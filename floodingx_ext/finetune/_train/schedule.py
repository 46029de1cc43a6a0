"""Each step's rows, seed and learning rate. All follow from its number, so a run can resume."""

import math
import random
from collections.abc import Sequence

import torch

from floodingx_ext.finetune._train.settings import Settings

_BATCHES_PER_WINDOW = 50  # sorting a whole epoch would give the same batches in every epoch


class Schedule:
    def __init__(self, settings: Settings, rows: int):
        self._settings, self._rows = settings, rows
        self.steps_per_epoch = math.ceil(rows / settings.batch_size)
        self.steps = self.steps_per_epoch * settings.epochs
        if settings.warmup.endswith("%"):
            self.warmup_steps = int(self.steps * float(settings.warmup[:-1]) / 100)
        else:
            self.warmup_steps = int(settings.warmup)
        self.warmup_was_cut = self.warmup_steps > self.steps  # the rate would never be reached
        if self.warmup_was_cut:
            self.warmup_steps = self.steps // 10
        self.lengths: Sequence[int] | None = None  # if set, batches hold rows of like length
        self._epoch, self._batches = -1, list[list[int]]()

    def seed(self, *purpose: object) -> int:
        return random.Random(repr((self._settings.seed, *purpose))).getrandbits(63)

    def rows(self, step: int) -> list[int]:
        """Return the whole batch of ``step``, counted from 0."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._batches_of(epoch)
        return self._batches[index]

    def _batches_of(self, epoch: int) -> list[list[int]]:
        generator = torch.Generator().manual_seed(self.seed("epoch", epoch))
        order = torch.randperm(self._rows, generator=generator).tolist()
        size = self._settings.batch_size
        if self.lengths is None:
            return cut_rows(order, size)
        whole = self._rows - self._rows % size  # the short batch stays a random one, and the last
        batches = [
            batch
            for window in cut_rows(order[:whole], size * _BATCHES_PER_WINDOW)
            for batch in cut_rows(sorted(window, key=self.lengths.__getitem__), size)
        ]
        shuffled = torch.randperm(len(batches), generator=generator).tolist()
        return [batches[index] for index in shuffled] + cut_rows(order[whole:], size)

    def learning_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self._settings.learning_rate * step / self.warmup_steps
        return self._settings.learning_rate * (self.steps - step) / (self.steps - self.warmup_steps)


def cut_rows(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
