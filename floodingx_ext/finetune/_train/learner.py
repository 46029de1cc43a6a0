"""One optimizer step of any method, and the state that it changes."""

import math
import operator
from typing import Any

import torch

from floodingx_ext._utils import read_numbers
from floodingx_ext.finetune._train.job import Job
from floodingx_ext.finetune._train.methods.plain import Event, Method


class Learner:
    def __init__(self, job: Job, method_type: type[Method]):
        self.job = job
        job.processes.seed(job.schedule.seed("method"))  # the same on every process
        self.method = method_type(job)
        model_parameters = [p for p in job.classifier.model.parameters() if p.requires_grad]
        self._parameters = model_parameters + self.method.parameters()
        groups: list[dict[str, Any]] = [  # biases and normalisation weights do not decay
            {"params": [p for p in self._parameters if p.ndim > 1]},
            {"params": [p for p in self._parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        decay = job.settings.weight_decay
        # Fused AdamW on MPS applies a step that overflowed: pytorch/pytorch#186360.
        self._is_fused = not (
            job.processes.device.type == "mps" and job.classifier.scaler.is_enabled()
        )
        self._optimizer = torch.optim.AdamW(
            groups, weight_decay=decay, eps=1e-8, fused=self._is_fused
        )
        self.steps_done = 0
        self._losses: list[float] = []
        self._epoch, self._examples = -1, job.splits.train

    def step(self) -> list[Event]:
        job, scaler = self.job, self.job.classifier.scaler
        if (epoch := self.steps_done // job.schedule.steps_per_epoch) != self._epoch:
            self._epoch, self._examples = epoch, job.begin_epoch(epoch)
        self._optimizer.zero_grad()
        loss = self._backward(job.schedule.rows(self.steps_done))
        # Under fp16 the scaler skips such a step, and halves its scale each time.
        if not math.isfinite(loss) and scaler.get_scale() <= 1:
            raise ValueError(
                f"The loss is {loss} at step {self.steps_done + 1}. Lower --learning-rate"
                f"{', or use --precision bf16' if scaler.is_enabled() else ''}."
            )
        job.processes.add_up_gradients(self._parameters)
        events = self.method.finish_step(self.steps_done + 1, loss)
        # GradScaler initialises on its first scale(), which a rank without rows never calls.
        scaler.scale(torch.zeros((), device=job.processes.device))
        if job.settings.clip:
            scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, job.settings.clip)
        for group in self._optimizer.param_groups:
            group["lr"] = job.schedule.learning_rate(self.steps_done)
        scaler.step(self._optimizer)
        scaler.update()
        self.steps_done += 1
        if math.isfinite(loss):
            self._losses.append(loss)
        return events

    def _backward(self, rows: list[int]) -> float:
        job = self.job
        job.processes.seed(job.schedule.seed("step", self.steps_done, job.processes.rank))
        own, weights, losses = job.processes.share(rows), [], []
        for part in job.classifier.passes(self._examples.texts, own, job.rows_per_pass):
            weights.append(len(part) / len(rows))
            batch = self.method.encode(self._examples, part)
            losses.append(self.method.backward(batch, weights[-1]))
        return job.processes.total(sum(map(operator.mul, weights, read_numbers(losses))))[0]

    def metrics(self) -> dict[str, float]:
        """Return means over the steps since the last call."""
        losses, self._losses = self._losses, []
        return {
            **self.method.metrics(),
            self.method.loss_name: sum(losses) / len(losses) if losses else math.nan,
            "learning_rate": self.job.schedule.learning_rate(self.steps_done - 1),
        }

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self.job.classifier.model,
            "optimizer": self._optimizer,
            "scaler": self.job.classifier.scaler,
            "method": self.method,
        }

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return {"steps_done": self.steps_done, "losses": self._losses, **parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self._losses = state["steps_done"], state["losses"]
        for group in state["optimizer"]["param_groups"]:  # it may come from another device
            group["fused"] = self._is_fused
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
