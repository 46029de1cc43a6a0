"""Training on a text and on its edit at once, with a loss that asks for the same answer to both."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._runs import Batch
from floodingx_ext._utils import to_device
from floodingx_ext.data import Examples
from floodingx_ext.finetune._train.methods.plain import Method


class Consistency(Method):
    def encode(self, examples: Examples, rows: Sequence[int]) -> Batch:
        """Append the edits to the rows. A row that got no edit is its own twin, to save time."""
        originals = self.job.splits.train
        changed = [row for row in rows if examples.texts[row] != originals.texts[row]]
        texts = [*originals.take(rows).texts, *examples.take(changed).texts]
        both = dataclasses.replace(originals.take([*rows, *changed]), texts=texts)
        places = {row: place for place, row in enumerate([*rows, *changed])}  # the later one stays
        twins = to_device(torch.tensor([places[row] for row in rows]), self.classifier.device)
        return {**self.classifier.encode(both, range(len(both))), "twins": twins}

    def backward(self, batch: Batch, weight: float) -> Tensor:
        inputs = dict(batch)
        twins = inputs.pop("twins")
        scores = self.classifier.forward(inputs).logits.float().log_softmax(1)
        original, edited = scores[: len(twins)], scores.index_select(0, twins)
        loss = F.nll_loss((original + edited) / 2, inputs["labels"][: len(twins)])
        # The Kullback-Leibler divergences in both directions, added up.
        divergence = ((original.exp() - edited.exp()) * (original - edited)).sum(1).mean()
        total = loss + self.settings.consistency_weight * divergence
        self.classifier.scaler.scale(total * weight).backward()
        return loss.detach()
