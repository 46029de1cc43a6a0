"""TAVAT (Li and Qiu, 2021): FreeLB with a second perturbation, which each token keeps."""

import math
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._runs import Batch
from floodingx_ext.finetune._train.job import Job
from floodingx_ext.finetune._train.methods.ascent import SAMPLE, TOKEN, FreeLB, direction, norm
from floodingx_ext.finetune._train.methods.plain import Event

_TINY = torch.finfo(torch.float32).tiny


class TAVAT(FreeLB):
    def __init__(self, job: Job):
        super().__init__(job)
        vocabulary, width = self.classifier.word_embeddings.shape
        self.table = self.noise(vocabulary, width) / math.sqrt(width)
        self._updates: list[tuple[Tensor, Tensor]] = []

    def backward(self, batch: Batch, weight: float) -> Tensor:
        delta, eta = self.start(batch), self.table[batch["input_ids"]]
        eta = eta / eta.norm().clamp_min(_TINY)
        step_size, losses = self.settings.adv_step_size, []
        for passes_left in reversed(range(self.settings.adv_steps)):
            # The two enter as a sum, so they have one gradient.
            loss, gradient = self.train_pass(batch, (delta + eta).requires_grad_(), weight)
            losses.append(loss)
            if passes_left:
                delta = delta + step_size * direction(gradient, SAMPLE)
                eta = eta + step_size * direction(gradient, TOKEN)
                lengths = norm(eta, TOKEN)
                eta = eta * lengths / lengths.amax(1, keepdim=True).clamp_min(_TINY)
                shrinkage = self.shrinkage(delta + eta)
                delta, eta = delta * shrinkage, eta * shrinkage
        self._updates.append((batch["input_ids"].flatten(), eta.flatten(0, 1)))
        return torch.stack(losses).mean()

    def finish_step(self, step: int, loss: float) -> list[Event]:
        is_alone = self.job.processes.size == 1
        target = self.table if is_alone else torch.zeros_like(self.table)
        while self._updates:
            target.index_add_(0, *self._updates.pop(0))
        if not is_alone:
            self.job.processes.add_up([target])
            self.table += target
        return []

    def state_dict(self) -> dict[str, Any]:
        return {"table": self.table}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table.copy_(state["table"])
