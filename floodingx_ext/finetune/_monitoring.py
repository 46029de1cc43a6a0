"""A callback that logs accordance from the steps of a Hugging Face Trainer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from floodingx_ext._model import LabelField
from floodingx_ext._monitor import AccordanceMonitor, BatchLabels, for_loggers
from floodingx_ext._utils import replaced
from floodingx_ext.finetune._label_column import loader_with_column, take_column


class AccordanceCallback(TrainerCallback):  # type: ignore[misc]
    """Adds the metrics of an :class:`floodingx_ext.AccordanceMonitor` to each log of the loss.

    Use it as ``trainer.add_callback(AccordanceCallback(trainer))``: a callback is shown neither the
    batches nor the logs in time, so it needs the trainer. ``labels`` is a key of the batch, a
    function of the batch, or a column of ``train_dataset``, which the model need not take. The
    other options are those of the monitor, which is ``callback.monitor`` once training starts.
    """

    def __init__(self, trainer: Trainer, *, labels: LabelField = None, **options: Any):
        self._trainer, self._labels, self._options = trainer, labels, options
        self.monitor = AccordanceMonitor(trainer.model, **options)
        self._patches = contextlib.ExitStack()
        if isinstance(labels, str):  # Trainer makes its loader before it calls on_train_begin
            trainer.train = functools.partial(self._train_with_column, trainer.train, labels)

    def _train_with_column(
        self, train: Callable[..., Any], column: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        if self not in trainer.callback_handler.callbacks:
            return train(*args, **kwargs)
        loader = functools.partial(
            loader_with_column, trainer, column, trainer.get_train_dataloader
        )
        with replaced(trainer, get_train_dataloader=loader):
            return train(*args, **kwargs)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._patches.close()  # a run that failed has not ended
        trainer = self._trainer
        if trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1:
            raise ValueError(
                "AccordanceCallback cannot see the passes of DeepSpeed or DataParallel. To train "
                "on several GPUs, start one process for each, as torchrun does."
            )
        self.monitor = AccordanceMonitor(trainer.model, **self._options)  # model_init makes it anew
        training_step, log = trainer.training_step, trainer.log

        def watched_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            step, field = trainer.state.global_step, self._labels
            if isinstance(field, str):
                labels = take_column(inputs, field, step)
            else:
                labels = BatchLabels(inputs, step, field)
            with self.monitor(labels, ends_step=trainer.accelerator.sync_gradients):
                return training_step(model, inputs, *args, **kwargs)

        def log_with_metrics(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            if "loss" in logs or "train_loss" in logs:
                logs.update(for_loggers(self.monitor, hasattr(trainer, "flooding")))
            log(logs, *args, **kwargs)

        self._patches.enter_context(
            replaced(trainer, training_step=watched_step, log=log_with_metrics)
        )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._patches.close()
