"""A Hugging Face Trainer that floods."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import find_batch_size

from floodingx_ext._training import (
    PROBE_BATCHES,
    Flooding,
    LabelField,
    Patterns,
    ShuffledRows,
    fixed_level,
    usual_interval,
)
from floodingx_ext._utils import replaced, require, sum_for_model
from floodingx_ext.finetune._micro_batches import Weights

_STATE_KEY = "floodingx_ext"
_RELIED_ON = (
    *("model_accepts_loss_kwargs", "_get_num_items_in_batch", "_prepare_inputs"),
    *("_train_batch_size", "_remove_unused_columns", "_get_collator_with_removed_columns"),
)


@dataclasses.dataclass
class _Step:
    """The micro-batches of one optimizer step."""

    size: int
    losses: list[Tensor] = dataclasses.field(default_factory=list)
    weight: float = 0.0  # of the micro-batches so far
    unit: float = 0.0  # the first one's weight, which keeps float16 gradients at their usual size


def _shared_among_replicas(model: Any) -> contextlib.AbstractContextManager[object]:
    """DataParallel's losses are averaged, so each replica must divide by its share of the items."""

    def share(_: object, args: Any, kwargs: dict[str, Any]) -> Any:
        if (items := kwargs.get("num_items_in_batch")) is None:
            return None
        replicas = len(model.device_ids)
        return args, kwargs | {"num_items_in_batch": (items / replicas).expand(replicas, 1)}

    if isinstance(model, torch.nn.DataParallel) and model.device_ids:
        return model.register_forward_pre_hook(share, with_kwargs=True)
    return contextlib.nullcontext()


class FloodingTrainer(Trainer):  # type: ignore[misc]
    """A ``Trainer`` that floods at ``flood_level``, a number or ``"auto"``.

    The step and its sign are those of the loss over all rows of an optimizer step, however
    gradient accumulation splits them. A loss that does not add up over its rows gets the step of
    ``Trainer``, with flooding's sign. ``loss`` in the logs stays raw, and :meth:`Flooding.metrics`
    joins it. Checkpoints carry the search. The other options are those of
    :class:`floodingx_ext.Flooding`, which ``trainer.flooding`` is once training starts.
    """

    def __init__(
        self,
        *args: Any,
        flood_level: float | Literal["auto"],
        probe_every: int | None = None,
        probe_batches: int = PROBE_BATCHES,
        patience: int = 3,
        threshold: float = 0.0,
        parameters: Patterns | None = None,
        labels: LabelField = None,
        **kwargs: Any,
    ):
        fixed_level(flood_level, "flood_level")
        super().__init__(*args, **kwargs)
        require(self, *_RELIED_ON)
        require(Trainer, "get_batch_samples", "training_step")
        if self.is_deepspeed_enabled:
            raise ValueError(
                "FloodingTrainer cannot reverse a step under DeepSpeed, which hides .grad."
            )
        self._flood_level = flood_level
        self._probe_every, self._probe_batches = probe_every, probe_batches
        self._patience, self._threshold, self._labels = patience, threshold, labels
        is_listed = parameters is None or isinstance(parameters, str)
        self._watched = parameters if is_listed else list(parameters or ())
        self.flooding: Flooding | None = None
        self._step = _Step(0)
        self.add_callback(_FloodingCallback(self))

    @property
    def _normalises_itself(self) -> bool:
        """Such a loss divides by the whole step's ``num_items_in_batch``, and only adds up."""
        return self.compute_loss_func is not None or bool(getattr(self, "loss_is_scaled_for_ga", 0))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        micro_batches, items = super().get_batch_samples(epoch_iterator, *args, **kwargs)
        self._step = _Step(len(micro_batches))
        # Some classifiers accept the item count and ignore it, and Trainer then adds up their
        # means unscaled. Without the count it averages them, and we correct their weights.
        return micro_batches, items if self._normalises_itself else None

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        step, args = self._step, (model, inputs, *args)
        if self._normalises_itself:
            loss: Tensor = super().training_step(*args, **kwargs)
            step.losses.append(loss.detach().float())
            return loss
        if not step.losses:
            model.train()
            is_split = step.size > 1 or self.args.world_size > 1
            self._weights.begin_step(inputs, lambda: self._samples(inputs), is_split)
        with replaced(self, compute_loss=functools.partial(self._weighted, self.compute_loss)):
            loss = super().training_step(*args, **kwargs)
        step.losses.append(loss.detach())
        if len(step.losses) < step.size:
            return torch.zeros_like(loss)  # its weight is known only after the last micro-batch
        factor = step.size * step.unit / (self._mean_over_ranks(step.weight) or math.nan)
        if factor != 1 and math.isfinite(factor):
            for grad in (p.grad for p in self.model.parameters() if p.grad is not None):
                grad.mul_(factor)
        step.losses = [torch.stack(step.losses).sum() * factor]
        return step.losses[0]

    def _samples(self, first: Any) -> Iterable[Any]:
        """Return batches of two rows or more, where the data set has an index to draw them by."""
        if not self._has_index:
            return [first]
        rows = self._probe_rows()
        return dataclasses.replace(rows, batch_size=max(rows.batch_size, 2))

    @property
    def _has_index(self) -> bool:
        return all(hasattr(self.train_dataset, name) for name in ("__getitem__", "__len__"))

    def _weighted(self, compute_loss: Callable[..., Any], model: Any, inputs: Any, **_: Any) -> Any:
        """Weigh a micro-batch by what its mean divides by, whichever class computes that mean."""
        step, rows = self._step, find_batch_size(inputs) or 1
        loss, items = self._own_mean(compute_loss, model, inputs)
        weight = self._weights.of(loss, rows, items)
        step.weight += weight
        step.unit = step.unit or self._mean_over_ranks(weight) or 1
        if not weight:  # the loss is 0 / 0, but other ranks wait for every parameter's gradient
            return sum(p.sum() for p in model.parameters() if p.requires_grad) * 0
        return loss * (weight / step.unit)

    def _own_mean(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, factor: int = 1
    ) -> Any:
        """Return the loss of these rows as if they were a whole step, and their number of items."""
        # Trainer counts the labels only for a model that takes the count, but a subclass's loss may
        # divide by it with any model. Under DataParallel it would divide the count among the GPUs.
        with replaced(self.args, average_tokens_across_devices=False):
            with replaced(self, model_accepts_loss_kwargs=True), replaced(self.args, _n_gpu=1):
                items = self._get_num_items_in_batch([inputs], self.args.device)
            if items is None:
                items = torch.tensor(find_batch_size(inputs) or 1, device=self.args.device)
            with _shared_among_replicas(model):
                loss = compute_loss(model, inputs, num_items_in_batch=items * factor)
        return loss.mean(), items

    def _mean_over_ranks(self, number: float) -> float:
        total, ranks = sum_for_model((number, 1), None, self.model)
        return total / ranks

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.flooding is not None:
            logs.update(self.flooding.metrics())
            self._store_state()
        super().log(logs, *args, **kwargs)

    def _begin_flooding(self) -> None:
        is_auto = self._flood_level == "auto"
        probe_every = self._probe_every
        batches = self._probe_rows() if is_auto else None
        if is_auto and probe_every is None:
            batches_per_epoch = len(self.train_dataset) // (
                self._train_batch_size * self.args.world_size
            )
            accumulation = self.args.gradient_accumulation_steps
            probe_every = usual_interval(batches_per_epoch, self._probe_batches, accumulation)
        self._weights = Weights(self.model, self._probe_loss)
        self.flooding = Flooding(
            self.model,
            self._flood_level,
            loss_fn=self._probe_loss,
            batches=batches,
            probe_every=probe_every,
            probe_batches=self._probe_batches,
            patience=self._patience,
            threshold=self._threshold,
            parameters=self._watched,
            labels=self._labels,
        )
        if (saved := self.state.stateful_callbacks.get(_STATE_KEY)) is not None:
            self.flooding.load_state_dict(saved)

    def _probe_rows(self) -> ShuffledRows:
        dataset = self.train_dataset
        if not self._has_index:
            raise ValueError('flood_level="auto" needs a train_dataset with a length and an index.')
        collate = self.data_collator
        if hasattr(dataset, "column_names"):
            dataset = self._remove_unused_columns(dataset, description="probe")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="probe")
        size = max(self._train_batch_size // max(self.args.n_gpu, 1), 1)  # auto_find_batch_size's
        seed = self.args.seed + self.args.process_index
        return ShuffledRows(len(dataset), size, seed, lambda r: collate([dataset[i] for i in r]))

    def _probe_loss(self, batch: Any, factor: int = 1) -> Tensor:
        with self.compute_loss_context_manager():
            loss: Tensor = self._own_mean(
                self.compute_loss, self.model, self._prepare_inputs(batch), factor
            )[0]
        return loss

    def _flood_step(self) -> None:
        assert self.flooding is not None
        if not self._step.losses:
            raise ValueError(
                f"{type(self).__name__}.training_step does not call that of FloodingTrainer, which "
                "therefore cannot see the loss. Call super().training_step, or override "
                "compute_loss instead."
            )
        self.flooding.reverse_gradients(torch.stack(self._step.losses).sum())
        self._store_state()

    def _store_state(self) -> None:
        # Part of trainer_state.json, so it is saved and restored with the checkpoint itself.
        assert self.flooding is not None
        self.state.stateful_callbacks[_STATE_KEY] = self.flooding.state_dict()


class _FloodingCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: FloodingTrainer):
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._begin_flooding()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._trainer._flood_step()
