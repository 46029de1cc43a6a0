"""A Hugging Face Trainer that floods."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import find_batch_size

from floodingx_ext._training import (
    PROBE_BATCHES,
    Flooding,
    ShuffledRows,
    fixed_level,
    probe_interval,
)

_STATE_KEY = "floodingx_ext"


class FloodingTrainer(Trainer):  # type: ignore[misc]
    """A ``Trainer`` that floods at ``flood_level``, a number or ``"auto"``.

    The sign comes from the mean loss over all rows of an optimizer step, however they are split
    by gradient accumulation. ``loss`` in the logs stays raw, and :meth:`Flooding.metrics` joins it.
    Checkpoints carry the search. The other options are those of :class:`floodingx_ext.Flooding`,
    which ``trainer.flooding`` is once training starts.
    """

    def __init__(
        self,
        *args: Any,
        flood_level: float | Literal["auto"],
        probe_every: int | None = None,
        probe_batches: int = PROBE_BATCHES,
        patience: int = 3,
        threshold: float = 0.0,
        **kwargs: Any,
    ):
        fixed_level(flood_level, "flood_level")
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise ValueError(
                "FloodingTrainer cannot reverse a step under DeepSpeed, which hides .grad."
            )
        self._flood_level = flood_level
        self._probe_every, self._probe_batches = probe_every, probe_batches
        self._patience, self._threshold = patience, threshold
        self.flooding: Flooding | None = None
        self._step_losses: list[Tensor] = []
        self._row_weights: list[float] = []
        self._loss_weight = 1.0
        self.add_callback(_FloodingCallback(self))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        micro_batches, items = super().get_batch_samples(epoch_iterator, *args, **kwargs)
        if self.compute_loss_func is not None or getattr(self, "loss_is_scaled_for_ga", None):
            return micro_batches, items  # the user's loss divides by `items` itself
        # Some classifiers accept the item count and ignore it, and Trainer then adds up their
        # means unscaled. Without the count it averages them, and we weigh each by its rows.
        rows = [find_batch_size(batch) or 1 for batch in micro_batches]
        self._row_weights = [count * len(rows) / sum(rows) for count in rows]
        return micro_batches, None

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._loss_weight = self._row_weights.pop(0) if self._row_weights else 1.0
        try:
            loss: Tensor = super().training_step(*args, **kwargs)
        finally:
            self._loss_weight = 1.0
        self._step_losses.append(loss.detach().float())
        return loss

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(*args, **kwargs)
        return loss if self._loss_weight == 1 else loss * self._loss_weight

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.flooding is not None:
            logs.update(self.flooding.metrics())
            self._store_state()
        super().log(logs, *args, **kwargs)

    def _begin_flooding(self) -> None:
        self._step_losses.clear()
        is_auto = self._flood_level == "auto"
        probe_every = self._probe_every
        batches = self._probe_rows() if is_auto else None
        if is_auto and probe_every is None:
            ranks = self.args.world_size
            rows = self.args.train_batch_size * self.args.gradient_accumulation_steps * ranks
            probe_every = probe_interval(len(self.train_dataset) // rows)
        self.flooding = Flooding(
            self.model,
            self._flood_level,
            loss_fn=self._probe_loss,
            batches=batches,
            probe_every=probe_every,
            probe_batches=self._probe_batches,
            patience=self._patience,
            threshold=self._threshold,
        )
        if (saved := self.state.stateful_callbacks.get(_STATE_KEY)) is not None:
            self.flooding.load_state_dict(saved)

    def _probe_rows(self) -> ShuffledRows:
        dataset = self.train_dataset
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise ValueError('flood_level="auto" needs a train_dataset with a length and an index.')
        collate = self.data_collator
        if hasattr(dataset, "column_names"):
            dataset = self._remove_unused_columns(dataset, description="probe")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="probe")
        size, seed = self.args.per_device_train_batch_size, self.args.seed + self.args.process_index
        return ShuffledRows(len(dataset), size, seed, lambda r: collate([dataset[i] for i in r]))

    def _probe_loss(self, batch: Any) -> Tensor:
        with self.compute_loss_context_manager():
            inputs = self._prepare_inputs(dict(batch))
            rows = find_batch_size(inputs) if self.compute_loss_func is not None else None
            loss: Tensor = self.compute_loss(self.model, inputs, num_items_in_batch=rows)
        return loss

    def _flood_step(self) -> None:
        assert self.flooding is not None
        self.flooding.reverse_gradients(torch.stack(self._step_losses).sum())
        self._step_losses.clear()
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
