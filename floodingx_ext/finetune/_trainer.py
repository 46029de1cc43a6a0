"""A Hugging Face Trainer that floods."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import find_batch_size

from floodingx_ext._flooding import (
    PATIENCE,
    PROBE_BATCHES,
    Flooding,
    ShuffledRows,
    Threshold,
    fixed_level,
    probe_options_given,
    usual_interval,
    warn_if_unflooded,
)
from floodingx_ext._model import LabelField, Patterns, parameters_of
from floodingx_ext._utils import replaced, require, warn_caller
from floodingx_ext.finetune._label_column import loader_with_column, take_column

_STATE_KEY = "floodingx_ext"
_RELIED_ON = (
    *("model_accepts_loss_kwargs", "_get_num_items_in_batch", "_prepare_inputs"),
    *("_train_batch_size", "_remove_unused_columns", "_get_collator_with_removed_columns"),
)
_OTHER_STEP = (
    "FloodingTrainer takes the mean of a step's losses over its micro-batches and processes. The "
    "installed Trainer would add them up, and count on each to divide by num_items_in_batch. For a "
    "loss that ignores that count, as most classifiers' do, Trainer's gradient and logged loss are "
    "{times} times as large. For one that uses it, Trainer weights each part by its labels. For a "
    "baseline with the same step, use FloodingTrainer with flood_level=0."
)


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

    The step is that of the mean of its micro-batches' losses, as in a plain loop, and flooding
    changes only its sign. It warns once where ``Trainer`` would take another step. ``loss`` in the
    logs stays raw, and :meth:`Flooding.metrics` joins it. Checkpoints carry the search. The other
    options are those of :class:`floodingx_ext.Flooding`, which ``trainer.flooding`` is once
    training starts. A fixed level is probed if one of them is given.
    """

    def __init__(
        self,
        *args: Any,
        flood_level: float | Literal["auto"],
        probe_every: int | None = None,
        probe_batches: int = PROBE_BATCHES,
        patience: int = PATIENCE,
        threshold: Threshold = None,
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
        is_listed = parameters is None or isinstance(parameters, str)
        self._probe_options: dict[str, Any] = {
            "probe_every": probe_every,
            "probe_batches": probe_batches,
            "patience": patience,
            "threshold": threshold,
            "parameters": parameters if is_listed else list(parameters or ()),
            "labels": labels,
        }
        self.flooding: Flooding | None = None
        self._losses: list[Tensor] = []  # of this step's micro-batches; they add up to its mean
        self._has_warned = False
        self.add_callback(_FloodingCallback(self))

    @property
    def _normalises_itself(self) -> bool:
        """Such a loss divides by the whole step's ``num_items_in_batch``, and only adds up."""
        return self.compute_loss_func is not None or bool(getattr(self, "loss_is_scaled_for_ga", 0))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        micro_batches, items = super().get_batch_samples(epoch_iterator, *args, **kwargs)
        self._losses = []
        if self._normalises_itself:
            return micro_batches, items
        if items is not None and not self._has_warned:
            self._warn_of_other_step(len(micro_batches))
        # Some classifiers accept the item count and ignore it, and Trainer then adds up their
        # means unscaled. Without the count it averages them.
        return micro_batches, None

    def _warn_of_other_step(self, micro_batches: int) -> None:
        times = 1 if getattr(self, "loss_is_scaled_for_ga", None) is False else micro_batches
        if self.args.average_tokens_across_devices:
            times *= max(self.args.world_size, self.args.n_gpu)
        if times > 1:
            self._has_warned = True
            warn_caller(_OTHER_STEP.format(times=times))

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with contextlib.ExitStack() as stack:
            if not self._normalises_itself:
                own_mean = functools.partial(self._own_mean, self.compute_loss)
                stack.enter_context(replaced(self, compute_loss=own_mean))
            loss: Tensor = super().training_step(*args, **kwargs)
        self._losses.append(loss.detach().to(torch.promote_types(loss.dtype, torch.float32)))
        return loss

    def _own_mean(self, compute_loss: Callable[..., Any], model: Any, inputs: Any, **_: Any) -> Any:
        """Return the loss of these rows as if they were a whole step."""
        # Trainer counts the labels only for a model that takes the count, but a subclass's loss may
        # divide by it with any model. Under DataParallel it would divide the count among the GPUs.
        with replaced(self.args, average_tokens_across_devices=False):
            with replaced(self, model_accepts_loss_kwargs=True), replaced(self.args, _n_gpu=1):
                items = self._get_num_items_in_batch([inputs], self.args.device)
            if items is None:
                items = torch.tensor(find_batch_size(inputs) or 1, device=self.args.device)
            with _shared_among_replicas(model):
                # Rows that are all ignored then have a loss of 0, not 0 / 0.
                return compute_loss(model, inputs, num_items_in_batch=items.clamp(min=1)).mean()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.flooding is not None:
            logs.update(self.flooding.metrics())
            self._store_state()
        super().log(logs, *args, **kwargs)

    def _begin_flooding(self) -> None:
        options = dict(self._probe_options)
        if self._flood_level == "auto" or probe_options_given(**options):
            options |= self._probe_inputs()
            if options["probe_every"] is None:
                options["probe_every"] = usual_interval(
                    len(self.train_dataset) // (self._train_batch_size * self.args.world_size),
                    options["probe_batches"],
                    self.args.gradient_accumulation_steps,
                )
        self.flooding = Flooding(self.model, self._flood_level, **options)
        if (saved := self.state.stateful_callbacks.get(_STATE_KEY)) is not None:
            self.flooding.load_state_dict(saved)

    def _probe_inputs(self) -> dict[str, Any]:
        if not isinstance(column := self._probe_options["labels"], str):
            return {"loss_fn": self._probe_loss, "batches": self._probe_rows()}
        shuffled = loader_with_column(self, column, self._probe_rows)

        def with_labels(rows: list[int]) -> tuple[Any, Any]:
            batch = shuffled.collate(rows)
            return batch, take_column(batch, column, 0).tolist()

        return {
            "loss_fn": lambda pair: self._probe_loss(pair[0]),
            "batches": dataclasses.replace(shuffled, collate=with_labels),
            "labels": 1,
        }

    def _probe_rows(self) -> ShuffledRows:
        dataset = self.train_dataset
        if not all(hasattr(dataset, name) for name in ("__getitem__", "__len__")):
            raise ValueError(
                'flood_level="auto", and any option of the probe, needs a train_dataset with a '
                "length and an index."
            )
        collate = self.data_collator
        if hasattr(dataset, "column_names"):
            dataset = self._remove_unused_columns(dataset, description="probe")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="probe")
        size = max(self._train_batch_size // max(self.args.n_gpu, 1), 1)  # auto_find_batch_size's
        seed = self.args.seed + self.args.process_index
        return ShuffledRows(len(dataset), size, seed, lambda r: collate([dataset[i] for i in r]))

    def _probe_loss(self, batch: Any) -> Tensor:
        with self.compute_loss_context_manager():
            loss: Tensor = self._own_mean(
                self.compute_loss, self.model, self._prepare_inputs(batch)
            )
        return loss

    def _flood_step(self) -> None:
        assert self.flooding is not None
        if not self._losses:
            raise ValueError(
                f"{type(self).__name__}.training_step does not call that of FloodingTrainer, which "
                "therefore cannot see the loss. Call super().training_step, or override "
                "compute_loss instead."
            )
        self.flooding._reverse(torch.stack(self._losses).sum(), parameters_of(self.optimizer))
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

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._trainer.flooding is not None:
            warn_if_unflooded(self._trainer.flooding)
