"""Accordance at fixed weights, measured without leaving a trace in the training run."""

import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._accordance import AccordanceTracker, Label
from floodingx_ext._training.batches import labels_of, take_rows
from floodingx_ext._training.by_class import class_gradients, trainable_parameters
from floodingx_ext._training.jackknife import sketch, standard_error
from floodingx_ext._utils import check_model


@dataclasses.dataclass(frozen=True)
class Probe:
    """What :func:`probe_accordance` returns."""

    accordance: float
    standard_error: float  # NaN with two batches
    loss: float  # the mean over the batches' rows, with dropout off
    batches: int
    skipped: int  # batches left out for inf or NaN


class NoPairError(ValueError):
    """The batches, less those with inf or NaN, hold no pair to compare."""


def probe_accordance(
    model: torch.nn.Module,
    loss_fn: Callable[[Any], Tensor],
    batches: Iterable[Any],
    *,
    parameters: Iterable[str] | None = None,
) -> Probe:
    """Measure accordance over ``batches`` at the present weights, with dropout off.

    A batch is a dict with ``"labels"``, or a tuple that ends with the labels. ``loss_fn(batch)``
    returns the mean loss, and is called with the rows of one class at a time. ``parameters`` names
    those to watch. The model's mode, ``.grad`` and the random state are as before afterwards, and
    no other process is involved.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> batch = torch.ones(2, 1), torch.tensor([0, 1])
    >>> def loss_fn(batch):
    ...     logits = model(batch[0]).squeeze(1)
    ...     return torch.nn.functional.binary_cross_entropy_with_logits(logits, batch[1].float())
    >>> probe_accordance(model, loss_fn, [batch] * 3).accordance
    -1.0
    """
    watched = _watched(model, parameters)
    sizes = {name: parameter.numel() for name, parameter in watched.items()}
    tracker = AccordanceTracker()
    units: list[Tensor] = []
    classes: list[Label] = []
    batch_ids: list[int] = []
    loss_sum = rows = 0.0
    with random_state_kept(model), _in_eval_mode(model), torch.inference_mode(False):
        for index, batch in enumerate(batches):
            labels = labels_of(batch, index)
            split = class_gradients(_on_rows(loss_fn, batch, len(labels)), watched, labels)
            skipped = tracker.skipped
            tracker.update(split.grads, split.labels)
            if tracker.skipped == skipped:
                units += [sketch(gradient, sizes) for gradient in split.grads]
                classes += split.labels
                batch_ids += [index] * len(split.labels)
                loss_sum += split.loss.item() * len(labels)
                rows += len(labels)
            del split  # or two batches' gradients would be held at once
    try:
        value = tracker.compute().item()
    except ValueError as error:
        raise NoPairError(f"batches cannot be probed. {error}") from None
    error_bar = standard_error(units, classes, batch_ids)
    return Probe(value, error_bar, loss_sum / rows, tracker.batches, tracker.skipped)


def _on_rows(loss_fn: Callable[[Any], Tensor], batch: Any, size: int) -> Callable[[Tensor], Tensor]:
    return lambda rows: loss_fn(take_rows(batch, rows, size))


def _watched(model: torch.nn.Module, names: Iterable[str] | None) -> dict[str, Tensor]:
    check_model(model)
    trainable = trainable_parameters(model)
    try:
        return trainable if names is None else {name: trainable[name] for name in names}
    except KeyError as error:
        raise ValueError(f"parameters names {error}, which the model does not train.") from None


@contextlib.contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    cudnn = torch.backends.cudnn.enabled
    # cuDNN has no backward for a recurrent layer in eval mode.
    recurrent = any(isinstance(module, torch.nn.RNNBase) for module, _ in modes)
    try:
        torch.backends.cudnn.enabled = cudnn and not recurrent
        model.eval()
        yield
    finally:
        torch.backends.cudnn.enabled = cudnn
        for module, training in modes:  # parents first, so that each child has the last word
            if module.training != training:
                module.train(training)


@contextlib.contextmanager
def random_state_kept(model: torch.nn.Module) -> Iterator[None]:
    """Put back the generators of torch, Python and NumPy, from which data loaders draw."""
    devices = {p.device for p in model.parameters() if p.device.type != "cpu"}
    device_type = next((device.type for device in devices), "cuda")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=device_type))
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        yield
