"""PGD (Madry et al., 2018) and FreeLB (Zhu et al., 2020): gradient ascent on word embeddings."""

import torch
from torch import Tensor

from floodingx_ext._runs import Batch
from floodingx_ext.finetune._train.methods.plain import Method

SAMPLE, TOKEN = (1, 2), (2,)  # the dimensions of [batch, token, feature] that a norm spans


def norm(values: Tensor, over: tuple[int, ...]) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(values, dim=over, keepdim=True)
    return lengths


def direction(gradient: Tensor, over: tuple[int, ...]) -> Tensor:
    """Return the unit gradient, or zeros where fp16 overflowed."""
    return (gradient / norm(gradient, over).clamp_min(1e-8)).nan_to_num(0, 0, 0)


class Ascent(Method):
    """What the adversarial methods share."""

    loss_name = "adversarial_loss"

    def noise(self, *shape: int) -> Tensor:
        values = torch.zeros(shape, device=self.classifier.device)
        size = self.settings.adv_init
        return values.uniform_(-size, size) if size else values

    def start(self, batch: Batch) -> Tensor:
        mask = batch["attention_mask"].unsqueeze(2)
        width = self.classifier.word_embeddings.shape[1]
        values_per_sample = mask.sum(1, keepdim=True).clamp_min(1) * width
        return self.noise(*mask.shape[:2], width) * mask / values_per_sample.sqrt()

    def shrinkage(self, perturbation: Tensor) -> Tensor | float:
        """Return the factor that brings each sample's perturbation within the bound."""
        bound = self.settings.adv_bound
        return bound / norm(perturbation, SAMPLE).clamp_min(bound) if bound else 1.0

    def ascend(self, delta: Tensor, gradient: Tensor) -> Tensor:
        moved = delta.detach() + self.settings.adv_step_size * direction(gradient, SAMPLE)
        return moved * self.shrinkage(moved)

    def input_gradient(self, loss: Tensor, delta: Tensor, keep_graph: bool = False) -> Tensor:
        """Return the gradient for ``delta`` alone, leaving ``.grad`` as it is."""
        scaler = self.classifier.scaler
        (gradient,) = torch.autograd.grad(scaler.scale(loss), delta, retain_graph=keep_graph)
        return gradient / self._loss_scale()

    def accumulate(self, loss: Tensor, weight: float, delta: Tensor) -> Tensor:
        """Add this pass's share to ``.grad``, and return the loss's gradient for ``delta``."""
        scaler, share = self.classifier.scaler, weight / self.settings.adv_steps
        scaler.scale(loss * share).backward()
        assert delta.grad is not None
        return delta.grad / (self._loss_scale() * share)

    def _loss_scale(self) -> Tensor | float:
        """Not ``get_scale``, which waits for the device."""
        scaler, device = self.classifier.scaler, self.classifier.device
        return scaler.scale(torch.ones((), device=device)) if scaler.is_enabled() else 1.0


class PGD(Ascent):
    """Ascends K times, then trains on the last perturbation alone: K + 1 passes."""

    def backward(self, batch: Batch, weight: float) -> Tensor:
        delta = self.start(batch)
        for _ in range(self.settings.adv_steps):
            loss = self.classifier.loss(batch, delta.requires_grad_())
            delta = self.ascend(delta, self.input_gradient(loss, delta))
        loss = self.classifier.loss(batch, delta)
        self.classifier.scaler.scale(loss * weight).backward()
        return loss.detach()


class FreeLB(Ascent):
    """Trains on every one of K passes, and ascends between them."""

    def backward(self, batch: Batch, weight: float) -> Tensor:
        delta, losses = self.start(batch), []
        for passes_left in reversed(range(self.settings.adv_steps)):
            loss, gradient = self.train_pass(batch, delta.requires_grad_(), weight)
            losses.append(loss)
            if passes_left:
                delta = self.ascend(delta, gradient)
        return torch.stack(losses).mean()

    def train_pass(self, batch: Batch, delta: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """Return the classification loss, and the gradient to ascend along."""
        loss = self.classifier.loss(batch, delta)
        return loss.detach(), self.accumulate(loss, weight, delta)
