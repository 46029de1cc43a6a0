"""The interface of a training method. Left as it is, it is plain training."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._runs import Batch
from floodingx_ext.data import Examples
from floodingx_ext.finetune._train.job import Job

Event = dict[str, Any]  # a line of the log


class Method:
    loss_name = "raw_loss"  # what the log calls the loss that backward returns
    keeps_model = True

    def __init__(self, job: Job):
        self.job, self.settings, self.classifier = job, job.settings, job.classifier

    def parameters(self) -> list[Tensor]:
        """Return what the optimizer trains besides the model."""
        return []

    def encode(self, examples: Examples, rows: Sequence[int]) -> Batch:
        """Return the batch for :meth:`backward`. ``examples`` hold this epoch's edits."""
        return self.classifier.encode(examples, rows)

    def backward(self, batch: Batch, weight: float) -> Tensor:
        """Add ``weight`` times the batch's gradient to ``.grad``; return its classification loss.

        ``weight`` is this batch's share of the step's rows, over all micro-batches and processes.
        """
        loss = self.classifier.loss(batch)
        self.classifier.scaler.scale(loss * weight).backward()
        return loss.detach()

    def finish_step(self, step: int, loss: float) -> list[Event]:
        """Act on the whole step's loss and gradient, before the optimizer. Every process does."""
        return []

    def is_done(self) -> bool:
        """Return whether the run may end before its last step."""
        return False

    def metrics(self) -> dict[str, float]:
        """Return what to log besides the loss, for the steps since the last call."""
        return {}

    def outcome(self) -> dict[str, Any]:
        """Return what belongs in the run's result."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class LabelSmoothing(Method):
    """Logs the loss without smoothing, so that its curve can stand beside the others."""

    def backward(self, batch: Batch, weight: float) -> Tensor:
        logits, labels = self.classifier.forward(batch).logits.float(), batch["labels"]
        loss = F.cross_entropy(logits, labels, label_smoothing=self.settings.smoothing)
        self.classifier.scaler.scale(loss * weight).backward()
        return F.cross_entropy(logits.detach(), labels)
