"""Takes one gradient per class of a batch, and the batch's own."""

import contextlib
import dataclasses
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from floodingx_ext._accordance import Label, Labels, read_labels
from floodingx_ext._model import (
    IGNORED,
    Parameters,
    buffers_kept,
    random_state_kept,
    rows_by_class,
    trainable_parameters,
    with_eager_gradients,
)
from floodingx_ext._probe.closures import check_argument_is_used
from floodingx_ext._probe.graph import MONITOR_ADVICE, check_graph, check_layer, gradient_of
from floodingx_ext._probe.split import ClassGradients, Part
from floodingx_ext._utils import (
    check_loss,
    ddp_without_collectives,
    is_out_of_memory,
    read_numbers,
    to_device,
)

_EXAMPLE = "lambda rows: criterion(model(x[rows]), y[rows])"
# A loop makes its closure anew in each step, but from the same code.
_CODE_THAT_USES_ITS_ROWS: "weakref.WeakSet[Any]" = weakref.WeakSet()


def class_gradients(
    loss_fn: Callable[[Tensor], Tensor],
    parameters: Parameters,
    labels: Labels,
    *,
    scaler: torch.amp.GradScaler | None = None,
    row_weights: Tensor | Sequence[float] | None = None,
) -> ClassGradients:
    """Take one gradient per class of a batch, with one forward and backward on each class's rows.

    ``loss_fn(rows)`` returns the loss over the rows with those indices. ``parameters`` is a module
    or its parameters; frozen ones are left out and tied ones count once. ``.grad`` is not touched.
    With a ``scaler``, the gradients carry its scale, which changes no cosine. Rows with the label
    -100 belong to no class. BatchNorm in training mode is refused.

    The step comes from one more pass, over the whole batch, and so is right for any loss.
    ``row_weights`` saves that pass: it states that the loss is ``(w * terms).sum() / w.sum()``,
    with one term for each row that depends on no other row.

    >>> weight, targets = torch.zeros(1, requires_grad=True), torch.tensor([1.0, 1.0, -4.0])
    >>> split = class_gradients(
    ...     lambda rows: (weight - targets[rows]).square().mean(), [weight], ["up", "up", "down"]
    ... )
    >>> split.labels, split.grads, split.loss
    (['down', 'up'], [[tensor([8.])], [tensor([-2.])]], tensor(6.))
    """
    trainable, values = trainable_parameters(parameters), read_labels(labels, "labels")
    if not (members := rows_by_class(values)):
        raise ValueError("labels is empty: the batch has no row.")
    stated = None if row_weights is None else _checked_weights(row_weights, len(values))
    passes = _Passes(
        loss_fn=loss_fn,
        model=parameters if isinstance(parameters, torch.nn.Module) else None,
        parameters=trainable,
        device=labels.device if isinstance(labels, Tensor) else torch.device("cpu"),
        scaler=scaler,
        members=members,
        weights=stated or [1.0] * len(values),
    )
    with ddp_without_collectives() as wrappers, torch.enable_grad():
        classes, step = passes.for_any_loss() if stated is None else passes.for_stated_weights()
        passes.check_rows_are_used(classes)
    ddp = (
        parameters
        if isinstance(parameters, DistributedDataParallel)
        else next(iter(wrappers), None)
    )
    classes.pop(IGNORED, None)
    return ClassGradients(classes, step, trainable, ddp)


@dataclasses.dataclass
class _Passes:
    """``for_any_loss`` and ``for_stated_weights`` return the classes, and the parts of the step."""

    loss_fn: Callable[[Tensor], Tensor]
    model: torch.nn.Module | None
    parameters: dict[Any, Tensor]
    device: torch.device  # of the rows' indices
    scaler: torch.amp.GradScaler | None
    members: dict[Label, list[int]]
    weights: list[float]  # of the rows
    is_graph_checked: bool = False

    def __post_init__(self) -> None:
        for layer in () if self.model is None else self.model.modules():
            check_layer(layer)

    def for_any_loss(self) -> tuple[dict[Label, Part], list[Part]]:
        whole = self._whole()
        if len(self.members) == 1:
            return dict.fromkeys(self.members, whole), [whole]
        with self._without_trace():
            classes = self._classes([label for label in self.members if label != IGNORED])
        whole_loss, *losses = read_numbers([part.loss for part in (whole, *classes.values())])
        for label, loss in zip(classes, losses, strict=True):
            if math.isfinite(whole_loss) and not math.isfinite(loss):
                raise ValueError(
                    f"loss_fn gives {loss} for class {label!r} alone, but not for the whole batch. "
                    "If that class has no weight in the loss, pass row_weights, with 0 for its "
                    f"rows. Or keep your loop: {MONITOR_ADVICE}"
                )
        return classes, [whole]

    def for_stated_weights(self) -> tuple[dict[Label, Part], list[Part]]:
        weighted = [c for c, rows in self.members.items() if any(self.weights[r] for r in rows)]
        classes = self._classes(weighted)
        return classes, list(classes.values()) or [self._whole()]

    def check_rows_are_used(self, classes: dict[Label, Part]) -> None:
        function = inspect.unwrap(getattr(self.loss_fn, "func", self.loss_fn))
        code = getattr(function, "__code__", type(function))
        if len(classes) < 2 or code in _CODE_THAT_USES_ITS_ROWS:
            return
        first, second, *_ = (self.members[label][:1] for label in classes)
        arguments = [self._indices(rows) for rows in (first * 2, second * 3, [])]
        with self._without_trace():
            check_argument_is_used(self.loss_fn, arguments, self.parameters.values(), _EXAMPLE)
        _CODE_THAT_USES_ITS_ROWS.add(code)

    @contextlib.contextmanager
    def _without_trace(self) -> Iterator[None]:
        """Leave the random state and the buffers as the pass over the whole batch left them."""
        buffers = contextlib.nullcontext() if self.model is None else buffers_kept(self.model)
        with random_state_kept(self.parameters.values()), buffers, with_eager_gradients():
            yield

    def _indices(self, rows: list[int]) -> Tensor:
        return to_device(torch.tensor(rows, dtype=torch.long, device="cpu"), self.device)

    def _loss(self, rows: list[int]) -> Tensor:
        loss = self.loss_fn(self._indices(rows))
        check_loss(loss, "The result of loss_fn")
        return loss

    def _whole(self) -> Part:
        rows = list(range(len(self.weights)))
        return self._part(self._loss(rows), rows, "the whole batch")

    def _classes(self, labels: list[Label]) -> dict[Label, Part]:
        with contextlib.ExitStack() as stack:
            if self.model is None:  # only a hook can then find the layers
                stack.enter_context(register_module_forward_pre_hook(check_layer))
            return {label: self._class(label) for label in labels}

    def _class(self, label: Label) -> Part:
        rows = self.members[label]
        try:
            loss = self._loss(rows)
        except (RuntimeError, ValueError, IndexError) as error:
            if is_out_of_memory(error) or len(rows) > 1:
                raise
            raise ValueError(
                f"loss_fn fails on class {label!r}, which has one row in this batch: {error}\n"
                "class_gradients gives each class a pass of its own, and some layers and losses "
                f"need two rows. {MONITOR_ADVICE}"
            ) from error
        return self._part(loss, rows, f"class {label!r}")

    def _part(self, loss: Tensor, rows: list[int], title: str) -> Part:
        if not self.is_graph_checked:
            check_graph(loss)
            self.is_graph_checked = len(rows) > 1
        scaled = self.scaler.scale(loss) if self.scaler else loss
        exact = loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        weight = sum(self.weights[row] for row in rows)
        return Part(len(rows), weight, exact, gradient_of(scaled, self.parameters, title))


def _checked_weights(row_weights: Any, rows: int) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        listed = row_weights.tolist() if hasattr(row_weights, "tolist") else row_weights
        weights = list(map(float, listed))
        if len(weights) == rows and all(0 <= weight < math.inf for weight in weights):
            return weights
    raise ValueError(f"row_weights must be {rows} finite numbers of at least 0, one for each row.")
