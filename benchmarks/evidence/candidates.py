"""Two costlier ways to train on edits, and the rows on which a recipe is chosen."""

import dataclasses
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._runs import Batch
from floodingx_ext.data import Examples
from floodingx_ext.finetune._editing import edited
from floodingx_ext.finetune._methods.plain import Event, Method

_LEAST_WORDS, _RUN = 12, 4


def unseen_rows(every: Examples, trained: Examples, count: int) -> Examples:
    """SST-2's rows are overlapping phrases, so a row that is not trained on may still be known."""

    def runs(text: str) -> set[tuple[str, ...]]:
        words = text.split()
        return {tuple(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1)}

    seen, chosen = {run for (text,) in trained.texts for run in runs(text)}, []
    for row in random.Random(0).sample(range(len(every)), len(every)):
        (text,) = every.texts[row]
        if len(text.split()) >= _LEAST_WORDS and seen.isdisjoint(runs(text)):
            seen |= runs(text)
            chosen.append(row)
    return every.take(chosen[:count])


class _TwoVersions(Method):
    """Makes its own batch of the step's rows. It serves one process, and cannot resume."""

    _step = 0

    def finish_step(self, step: int, loss: float) -> list[Event]:
        self._step = step
        return []

    def _versions(self, are_both_edited: bool) -> Examples:
        job = self.job
        rows = job.splits.train.take(job.schedule.rows(self._step))
        first, second = (
            edited(rows, editor, job.schedule.seed("version", self._step, number))
            for number, editor in enumerate([job.editor if are_both_edited else None, job.editor])
        )
        twice = rows.take([*range(len(rows))] * 2)
        return dataclasses.replace(twice, texts=[*first.texts, *second.texts])


class WorstOfTwo(_TwoVersions):
    def backward(self, batch: Batch, weight: float) -> Tensor:
        versions, count = self._versions(are_both_edited=True), len(batch["labels"])
        both = self.classifier.encode(versions, range(2 * count))
        self.classifier.model.eval()
        with torch.no_grad():
            logits = self.classifier.forward(both).logits
        self.classifier.model.train()
        worst = F.cross_entropy(logits, both["labels"], reduction="none").view(2, -1).argmax(0)
        rows = (torch.arange(count) + count * worst).tolist()
        return super().backward(self.classifier.encode(versions, rows), weight)


class SameAnswer(_TwoVersions):
    """Adds the symmetric Kullback-Leibler divergence between a text and its edit to the loss."""

    def backward(self, batch: Batch, weight: float) -> Tensor:
        versions = self._versions(are_both_edited=False)
        both = self.classifier.encode(versions, range(len(versions)))
        scores = self.classifier.forward(both).logits.log_softmax(1)
        loss, (clean, changed) = F.nll_loss(scores, both["labels"]), scores.chunk(2)
        divergence = ((clean.exp() - changed.exp()) * (clean - changed)).sum(1).mean()
        ((loss + divergence) * weight).backward()
        return loss.detach()
