"""Each way to take a training step's gradient and its accordance. All return the accordance."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext import AccordanceMonitor, accordance, class_gradients, combine

Step = Callable[[], Any]


class Job(NamedTuple):
    model: Any
    inputs: dict[str, Tensor]
    labels: Tensor  # on the host
    targets: Tensor  # the same on the model's device

    def losses(self, model: Any, rows: Any = slice(None)) -> Tensor:
        inputs = {name: value[rows] for name, value in self.inputs.items()}
        output = model(**inputs)
        if output.logits.ndim == 2:
            return F.cross_entropy(output.logits, self.targets[rows], reduction="none")
        following = inputs["input_ids"].roll(-1, 1)  # a decoder's labels only group its rows
        losses = F.cross_entropy(output.logits.flatten(0, 1), following.flatten(), reduction="none")
        by_row = losses.view_as(following).mean(1)
        routers = getattr(output, "router_logits", None)
        return by_row + _balancing_losses(routers, len(by_row), model.config) if routers else by_row

    def members(self) -> Tensor:
        is_member = torch.eq(self.labels.unique()[:, None], self.labels)
        return is_member.to(self.targets.device, torch.float32)


def _balancing_losses(routers: tuple[Tensor, ...], rows: int, config: Any) -> Tensor:
    """Return each row's share of Mixtral's balancing loss, since the peer needs a loss for each."""
    chances = torch.stack(routers).softmax(-1)
    chosen = chances.topk(config.num_experts_per_tok).indices
    load = F.one_hot(chosen, config.num_local_experts).sum(2).float().mean((0, 1))
    by_token = (chances @ load).mean(0) * config.num_local_experts * config.router_aux_loss_coef
    return cast(Tensor, by_token.view(rows, -1).mean(1))


def plain(job: Job) -> Step:
    def step() -> None:
        job.model.zero_grad()
        job.losses(job.model).mean().backward()

    return step


def monitored(job: Job) -> Step:
    monitor = AccordanceMonitor(job.model)

    def step() -> float:
        job.model.zero_grad()
        with monitor(job.labels):
            job.losses(job.model).mean().backward()
        return monitor.metrics()["accordance"]

    return step


def by_class_gradients(job: Job) -> Step:
    """With ``row_weights``, which saves its pass over the whole batch."""

    def step() -> float:
        job.model.zero_grad()
        split = class_gradients(
            lambda rows: job.losses(job.model, rows).mean(),
            job.model,
            job.labels,
            row_weights=[1] * len(job.labels),
        )
        split.backward()
        return accordance(split.grads, split.labels).item()

    return step


def by_masked_passes(job: Job) -> Step:
    def step() -> float:
        job.model.zero_grad()
        parameters = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
        losses = job.members() @ job.losses(job.model)
        grads = [
            torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
            for loss in losses
        ]
        combine(grads, [1 / len(job.labels)] * len(grads), add_to=parameters)
        return accordance(grads, range(len(grads))).item()

    return step


def _mean_cosine(dots: Tensor) -> float:
    lengths = dots.diagonal().sqrt()
    cosines = dots / lengths / lengths[:, None]
    return cosines.triu(1).sum().item() / (len(dots) * (len(dots) - 1) / 2)


def by_autogram(job: Job) -> Step:
    """The Gram matrix of the rows, added up by class, and then the step's own backward pass."""
    from torchjd.autogram import Engine

    model = _copy_for_peer(job.model)
    engine = Engine(model, batch_dim=0)

    def step() -> float:
        model.zero_grad()
        losses, members = job.losses(model), job.members()
        dots = members @ engine.compute_gramian(losses) @ members.T
        losses.mean().backward()
        return _mean_cosine(dots)

    return step


class _FrozenBatchNorm(torch.nn.Module):
    """BatchNorm in eval mode under another class, since both peers refuse torch's."""

    def forward(self: Any, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


def _copy_for_peer(original: Any) -> Any:
    model = copy.deepcopy(original)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.__class__ = _FrozenBatchNorm  # type: ignore[assignment]
        elif isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(module, torch.nn.ReLU):
            module.inplace = False
    return model


def by_opacus(job: Job) -> Step:
    """A gradient for each row, added up by class."""
    from opacus import GradSampleModule

    # Its hooks work in training mode only.
    model = GradSampleModule(_copy_for_peer(job.model).train(), strict=False)

    def step() -> float:
        model.zero_grad(set_to_none=True)
        job.losses(model).mean().backward()
        members = job.members()
        by_class = (members @ p.grad_sample.flatten(1) for p in model.parameters())
        return _mean_cosine(torch.stack([part @ part.T for part in by_class]).sum(0))

    return step
