"""Each step's rows, seed and learning rate. All follow from its number, so a run can resume."""

import math
import random

import torch

from floodingx_ext.finetune._settings import Settings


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
        self._epoch, self._order = -1, list[int]()

    def seed(self, *purpose: object) -> int:
        return random.Random(repr((self._settings.seed, *purpose))).getrandbits(63)

    def rows(self, step: int) -> list[int]:
        """Return the whole batch of ``step``, counted from 0."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(self.seed("epoch", epoch))
            self._epoch = epoch
            self._order = torch.randperm(self._rows, generator=generator).tolist()
        size = self._settings.batch_size
        return self._order[index * size : (index + 1) * size]

    def learning_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self._settings.learning_rate * step / self.warmup_steps
        return self._settings.learning_rate * (self.steps - step) / (self.steps - self.warmup_steps)
