"""Flooding and the monitor for Lightning. Needs the package ``lightning``."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from floodingx_ext._flooding import Flooding, fixed_level, usual_interval, warn_if_unflooded
from floodingx_ext._model import LabelField, parameters_of
from floodingx_ext._monitor import AccordanceMonitor, BatchLabels, for_loggers
from floodingx_ext._utils import private

__all__ = ["AccordanceCallback", "FloodingCallback"]


class FloodingCallback(Callback):  # type: ignore[misc]
    """Floods at ``level``, a number or ``"auto"``, with one sign for each optimizer step.

    ``training_step`` returns the plain loss. ``"auto"`` probes the training loader with
    ``loss_fn(module, batch)``, which returns that loss too, but must not log. A fixed level is
    probed if it has a ``loss_fn``. The other options are those of :class:`floodingx_ext.Flooding`,
    which ``callback.flooding`` is once training starts. Its metrics go to the loggers, and to
    ``trainer.callback_metrics``, where ``EarlyStopping`` and ``ModelCheckpoint`` look.
    """

    def __init__(
        self,
        level: float | Literal["auto"],
        *,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        **options: Any,
    ):
        if fixed_level(level, "level") is None and loss_fn is None:
            raise ValueError('level="auto" needs loss_fn(module, batch) to probe with.')
        self._level, self._loss_fn, self._options = level, loss_fn, options
        self.flooding: Flooding | None = None
        self._loaded: dict[str, Any] | None = None
        self._losses: list[Tensor] = []
        self._accumulation = 0
        self._has_published = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not module.automatic_optimization or "DeepSpeed" in type(trainer.strategy).__name__:
            raise ValueError(
                "FloodingCallback needs automatic optimization, and .grad, which DeepSpeed hides. "
                "With manual optimization, call Flooding.reverse_gradients before each step."
            )

        # Unlike the public hook, this one also finds that of a LightningDataModule.
        before_transfer = private(module, "_on_before_batch_transfer")

        def loss_fn(batch: Any) -> Tensor:
            assert self._loss_fn is not None
            batch = before_transfer(trainer.precision_plugin.convert_input(batch))
            with trainer.precision_plugin.forward_context():
                return self._loss_fn(module, trainer.strategy.batch_to_device(batch))

        options = dict(self._options)
        if self._loss_fn is not None:
            options = {"loss_fn": loss_fn, "batches": trainer.train_dataloader, **options}
            if options.get("probe_every") is None and isinstance(trainer.num_training_batches, int):
                options["probe_every"] = 1  # until on_train_batch_start knows better
        # A second fit of one trainer goes on where the first ended.
        state = self._loaded or (self.state_dict() if trainer.global_step else None)
        self.flooding = Flooding(module, self._level, **options)
        if state:
            self.flooding.load_state_dict(state)
        self._loaded, self._losses, self._accumulation = None, [], 0
        self._has_published = False
        if history := self.flooding.search.result().history:  # checkpoints lack callback_metrics
            _offer_to_callbacks(trainer, {"accordance": history[-1].accordance})

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # Not once at the start: a GradientAccumulationScheduler sets the factor in each epoch.
        if self._accumulation == trainer.accumulate_grad_batches:
            return
        self._accumulation = trainer.accumulate_grad_batches
        prober = self.flooding and self.flooding._prober
        batches = trainer.num_training_batches
        if prober and self._options.get("probe_every") is None and isinstance(batches, int):
            prober.interval = usual_interval(batches, len(prober.batches), self._accumulation)

    def on_before_backward(self, trainer: Trainer, _: LightningModule, loss: Tensor) -> None:
        # Lightning has already divided the loss for accumulation, and scaled it for float16.
        loss = loss.detach().float() * trainer.accumulate_grad_batches
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._losses.append(loss / scaler.scale(torch.ones_like(loss)) if scaler else loss)

    def on_before_optimizer_step(self, trainer: Trainer, _: Any, optimizer: Any) -> None:
        assert self.flooding is not None
        losses, self._losses = self._losses, []
        if losses:  # training_step may have returned None
            self.flooding._reverse(torch.stack(losses).mean(), parameters_of(optimizer))
        every = trainer.log_every_n_steps
        is_due = every and (trainer.global_step + 1) % every == 0
        # A callback that monitors a metric may look at any validation, and at an epoch's end.
        is_needed = not self._has_published or trainer.is_last_batch
        if is_due or is_needed or self.flooding._new_accordance is not None:
            _publish(trainer, self.flooding.metrics(), trainer.global_step)
            self._has_published = True

    def on_train_end(self, *_: Any) -> None:
        if self.flooding is not None:
            warn_if_unflooded(self.flooding)

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self.flooding.state_dict() if self.flooding else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


class AccordanceCallback(Callback):  # type: ignore[misc]
    """Logs the metrics of an :class:`floodingx_ext.AccordanceMonitor`, and changes no step.

    They go to the loggers and to ``trainer.callback_metrics``, once in ``log_every_n_steps`` and at
    the end of each epoch. ``labels`` is the labels' key or position, or a function of the batch.
    The other options are those of the monitor, which is ``callback.monitor`` once training starts.
    """

    def __init__(self, *, labels: LabelField = None, **options: Any):
        self._labels, self._options = labels, options
        self.monitor: AccordanceMonitor | None = None
        self._block: contextlib.ExitStack | None = None
        self._logged_step = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if "DeepSpeed" in type(trainer.strategy).__name__:
            raise ValueError("AccordanceCallback cannot see the passes of DeepSpeed. Use DDP.")
        self.monitor = AccordanceMonitor(module, **self._options)
        self._logged_step = trainer.global_step

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, number: int
    ) -> None:
        assert self.monitor is not None
        ends_step = None
        if module.automatic_optimization:
            ends_step = not private(trainer.fit_loop, "_should_accumulate")()
        labels, self._block = BatchLabels(batch, number, self._labels), contextlib.ExitStack()
        block, watching = self._block, self.monitor(labels, ends_step=ends_step)
        if trainer.strategy.model is module:
            block.enter_context(watching)
            return

        # DDP reaches training_step through a call of the module, whose result is no output.
        def begin(*_: object) -> None:
            handle.remove()
            block.enter_context(watching)

        handle = block.enter_context(module.register_forward_pre_hook(begin))

    def on_after_backward(self, _: Trainer, module: LightningModule) -> None:
        if module.automatic_optimization:  # the optimizer's calls need no watching
            self._end_block()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._end_block()
        is_due = 0 < trainer.log_every_n_steps <= trainer.global_step - self._logged_step
        if is_due or trainer.is_last_batch:  # other callbacks may look at the epoch's validation
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, _: LightningModule) -> None:
        self._end_block()
        self._log(trainer)

    def on_exception(self, _: Trainer, __: LightningModule, error: BaseException) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(type(error), error, error.__traceback__)

    def _end_block(self) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.close()

    def _log(self, trainer: Trainer) -> None:
        if self.monitor is not None and trainer.global_step > self._logged_step:
            floods = any(isinstance(callback, FloodingCallback) for callback in trainer.callbacks)
            _publish(trainer, for_loggers(self.monitor, floods), trainer.global_step - 1)
            self._logged_step = trainer.global_step


def _publish(trainer: Trainer, metrics: dict[str, float], step: int) -> None:
    _offer_to_callbacks(trainer, metrics)
    for logger in trainer.loggers if trainer.log_every_n_steps else ():
        logger.log_metrics(metrics, step=step)


def _offer_to_callbacks(trainer: Trainer, metrics: dict[str, float]) -> None:
    # Not module.log, which would repeat the last accordance to the loggers between two probes.
    device = trainer.strategy.root_device
    for name, value in metrics.items():
        trainer.callback_metrics[name] = torch.full((), float(value), device=device)
