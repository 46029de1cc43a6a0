"""Accordance at fixed weights, measured without leaving a trace in the training run."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from floodingx_ext._accordance import Label
from floodingx_ext._model import (
    IGNORED,
    LABELS_ADVICE,
    Groups,
    LabelField,
    Patterns,
    borrowed,
    labels_of,
    moved,
    names_by_group,
    ready_to_probe,
    rows_by_class,
    take_rows,
    unwrapped,
    watched_parameters,
)
from floodingx_ext._probe import plots
from floodingx_ext._probe.closures import check_argument_is_used
from floodingx_ext._probe.graph import (
    check_graph,
    check_layer,
    gradient_of,
    scaled_gradient_of,
    uses_float16,
)
from floodingx_ext._probe.jackknife import Sketcher, standard_error
from floodingx_ext._probe.tally import Gradient, NotFiniteError, Tally
from floodingx_ext._utils import check_loss, is_out_of_memory, to_host

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCHES_TO_LOOK_AHEAD = 32


@dataclasses.dataclass(frozen=True)
class Probe:
    """What :func:`probe_accordance` returns."""

    accordance: float
    standard_error: float  # NaN with two batches
    loss: float  # the mean of each class's loss in each batch, weighted by rows
    batches: int
    skipped: int  # batches left out for inf or NaN
    class_pairs: dict[Any, dict[Any, float]] | None = None  # if asked for, as are the groups
    groups: dict[str, float] | None = None

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        class_names: Mapping[Any, str] | Sequence[str] | None = None,
    ) -> "Figure":
        """Draw ``class_pairs`` and ``groups`` with matplotlib, and save the figure to ``path``."""
        if self.class_pairs is None and self.groups is None:
            raise ValueError(
                'There is nothing to draw. Probe with class_pairs=True or groups="layers".'
            )
        return plots.draw_probe(self.accordance, self.class_pairs, self.groups, class_names, path)


class NoPairError(ValueError):
    """The batches, less those with inf or NaN, hold no pair to compare."""


class _Batch(NamedTuple):
    number: int
    content: Any
    size: int
    rows: dict[Label, list[int]]  # by class

    def take(self, rows: list[int]) -> Any:
        return take_rows(
            self.content, torch.tensor(rows, dtype=torch.long, device="cpu"), self.size
        )


class _Cell(NamedTuple):
    label: Label
    batch: int
    loss: float
    rows: int
    sketch: Tensor


def probe_accordance(
    model: torch.nn.Module,
    loss_fn: Callable[[Any], Tensor],
    batches: Iterable[Any],
    *,
    labels: LabelField = None,
    parameters: Patterns | None = None,
    class_pairs: bool = False,
    groups: Groups | None = None,
) -> Probe:
    """Measure accordance over ``batches`` at the present weights, with the model in eval mode.

    A batch is a dict with ``"labels"``, or a tuple that ends with the labels; otherwise ``labels``
    is their key, their position or a function of the batch. ``loss_fn(batch)`` returns the mean
    loss, and is called with the rows of one class at a time, moved to the model's device.
    ``parameters`` holds the names, prefixes or patterns of those to watch. The model, ``.grad``, a
    loader and the random state are as before afterwards, and no other process is involved.

    ``class_pairs=True`` adds the accordance of every two classes. ``groups`` adds that of each of
    the ``"layers"``, or of each entry of a dict such as ``{"head": "classifier"}``.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> batch = torch.ones(2, 1), torch.tensor([[0.0], [1.0]])
    >>> def loss_fn(batch):
    ...     return torch.nn.functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])
    >>> round(probe_accordance(model, loss_fn, [batch] * 3).accordance, 6)
    -1.0
    """
    watched = watched_parameters(model, parameters)
    all_names = [name for name, _ in unwrapped(model).named_parameters()]
    members = {} if groups is None else names_by_group(list(watched), groups, all_names)
    with ready_to_probe(model, watched.values()):
        loss_on_device = LossOnDevice(model, loss_fn)
        walk = _Walk(model, loss_on_device, watched, list(members.values()))
        stream = _read(borrowed(batches), labels)
        first, has_many_classes = _look_ahead(stream)
        if labels is None:
            _check_labels_repeat(first)
        _check_batch_is_used(loss_on_device, first, watched)
        if has_many_classes and not class_pairs:
            walk.by_class(first)
        else:
            walk.by_batch(itertools.chain(first, stream))
    whole, *parts = walk.tallies
    classes, numbers = [cell.label for cell in walk.cells], [cell.batch for cell in walk.cells]
    if math.isnan(value := whole.accordance()):
        raise NoPairError(
            "batches cannot be probed. There is no pair to average over: that takes two batches "
            f"and two classes, but there are {len(set(numbers))} and {len(set(classes))}, beside "
            f"{walk.skipped} batches that held inf or NaN."
        )
    return Probe(
        value,
        standard_error([cell.sketch for cell in walk.cells], classes, numbers),
        sum(cell.loss * cell.rows for cell in walk.cells) / sum(c.rows for c in walk.cells),
        len(set(numbers)),
        walk.skipped,
        whole.by_pair() if class_pairs else None,
        None if groups is None else dict(zip(members, map(Tally.accordance, parts), strict=True)),
    )


class LossOnDevice:
    """Calls ``loss_fn`` on a batch that was moved to the model's device.

    A function that moves its own inputs may need some of them on the CPU, such as the lengths for
    ``pack_padded_sequence``. So if the moved batch fails, the batch is tried as it came.
    """

    def __init__(self, model: torch.nn.Module, loss_fn: Callable[[Any], Tensor]):
        device = next(p.device for p in model.parameters() if not p.is_meta)
        self._loss_fn, self._device = loss_fn, None if device.type == "cpu" else device

    def __call__(self, batch: Any) -> Tensor:
        loss = self._loss_fn(batch) if self._device is None else self._try(batch, self._device)
        check_loss(loss, "The result of loss_fn")
        return loss

    def _try(self, batch: Any, device: torch.device) -> Tensor:
        try:
            return self._loss_fn(moved(batch, device))
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            with contextlib.suppress(RuntimeError, TypeError):
                loss, self._device = self._loss_fn(batch), None
                return loss
            raise


def try_loss(
    model: torch.nn.Module,
    loss_fn: Callable[[Any], Tensor],
    batches: Sequence[Any],
    watched: dict[str, Tensor],
    labels: LabelField,
) -> None:
    """Take two gradients as a probe would, so that whatever would fail there fails now."""
    read = list(_read(batches, labels))
    if labels is None:
        _check_labels_repeat(read)
    with ready_to_probe(model, watched.values()):
        loss_on_device = LossOnDevice(model, loss_fn)
        _check_batch_is_used(loss_on_device, read, watched)
        walk = _Walk(model, loss_on_device, watched, [])
        for batch, label in itertools.islice(((b, c) for b in read for c in b.rows), 2):
            walk.measure(batch, label)


def _read(batches: Iterable[Any], field: LabelField) -> Iterator[_Batch]:
    for number, content in enumerate(batches):
        labels = labels_of(content, number, field)
        rows = rows_by_class(labels)
        rows.pop(IGNORED, None)
        yield _Batch(number, content, len(labels), rows)


def _check_batch_is_used(
    loss_fn: Callable[[Any], Tensor], batches: Sequence[_Batch], watched: dict[str, Tensor]
) -> None:
    first_rows = {
        label: (batch, rows[:1]) for batch in batches for label, rows in batch.rows.items()
    }
    if len(first_rows) > 1:
        (batch, row), (other_batch, other_row), *_ = first_rows.values()
        arguments = batch.take(row * 2), other_batch.take(other_row * 3), batch.take([])
        example = "lambda batch: criterion(model(batch[0]), batch[1])"
        check_argument_is_used(loss_fn, arguments, watched.values(), example)


def _check_labels_repeat(batches: Sequence[_Batch]) -> None:
    """A tuple's last item is taken for the labels, though no name says that it is."""
    rows = sum(len(own) for batch in batches for own in batch.rows.values())
    classes = {label for batch in batches for label in batch.rows}
    if len(classes) == rows > 2 and isinstance(batches[0].content, (tuple, list)):
        raise ValueError(
            f"No label repeats among these {rows} rows, so the batches may end in something else, "
            f"such as an index. {LABELS_ADVICE}"
        )


def _look_ahead(stream: Iterator[_Batch]) -> tuple[list[_Batch], bool]:
    """Return the first batches, and whether they are all, and cheaper to visit class by class.

    Batch by batch, a probe holds two gradients per class. Class by class, it holds one per batch.
    """
    first, classes = list[_Batch](), set[Label]()
    for batch in stream:
        first.append(batch)
        classes.update(batch.rows)
        if len(first) >= max(2 * len(classes), _BATCHES_TO_LOOK_AHEAD):
            break
    return first, 2 * len(classes) > len(first)


class _Walk:
    """Takes the gradient of each cell, in either order, and hands it to the tallies."""

    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[[Any], Tensor],
        watched: dict[str, Tensor],
        groups: list[list[str]],
    ):
        for layer in model.modules():
            check_layer(layer)
        self._loss_fn, self._watched = loss_fn, watched
        self._is_on_mps = any(parameter.is_mps for parameter in watched.values())
        self._sketcher = Sketcher(list(watched.values()))
        places = {name: place for place, name in enumerate(watched)}
        self._positions = [[places[name] for name in names] for names in (watched, *groups)]
        self._uses_float16: bool | None = None
        self.skipped = 0
        self._begin()

    def _begin(self) -> None:
        self.tallies = list(map(Tally, self._positions))
        self.cells: list[_Cell] = []

    def by_batch(self, batches: Iterable[_Batch]) -> None:
        for batch in batches:
            try:
                self._add_batch(batch)
            except NotFiniteError:
                self.skipped += 1

    def _add_batch(self, batch: _Batch) -> None:
        if found := [self.measure(batch, label) for label in batch.rows]:
            cells, gradients = zip(*found, strict=True)
            for tally in self.tallies:
                tally.add_round([cell.label for cell in cells], gradients)
            self.cells += cells

    def by_class(self, batches: list[_Batch]) -> None:
        """A batch with inf or NaN may already be in the sums, so the walk restarts without it."""
        while (broken := self._first_broken(batches)) is not None:
            batches = [batch for batch in batches if batch is not broken]
            self.skipped += 1
            self._begin()

    def _first_broken(self, batches: list[_Batch]) -> _Batch | None:
        for label in sorted({label for batch in batches for label in batch.rows}):
            holders = [batch for batch in batches if label in batch.rows]
            for batch in holders:
                try:
                    self._add_cell(batch, label, is_last=batch is holders[-1])
                except NotFiniteError:
                    return batch
            for tally in self.tallies:
                tally.end_round()
        return None

    def _add_cell(self, batch: _Batch, label: Label, is_last: bool) -> None:
        cell, gradient = self.measure(batch, label)
        for tally in self.tallies:
            tally.add_cell(batch.number, gradient, is_last)
        self.cells.append(cell)

    def _loss_on(self, batch: _Batch, rows: list[int]) -> Tensor:
        part = batch.take(rows)
        try:
            return self._loss_fn(part)
        except (RuntimeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            self._loss_fn(batch.content)  # if this fails too, the cut is not the cause
            raise ValueError(
                f"loss_fn takes batches[{batch.number}] whole, but fails on one class's rows: "
                f"{error}\nA probe cuts every tensor or list of a batch whose first dimension is "
                f"{batch.size}, the number of labels, and leaves the others whole. Give every "
                "field one row per example, batch first, and transpose or pack it inside loss_fn."
            ) from error

    def measure(self, batch: _Batch, label: Label) -> tuple[_Cell, Gradient]:
        rows, title = batch.rows[label], f"class {label!r}"
        loss = self._loss_on(batch, rows)
        value = loss.item()
        if not math.isfinite(value) and self._loss_on(batch, list(range(batch.size))).isfinite():
            raise ValueError(
                f"loss_fn gives {value} for {title} of batches[{batch.number}] alone, but not for "
                "the whole batch. If that class has no weight in the loss, pass labels= with a "
                "function that gives its rows the label -100."
            )
        if self._uses_float16 is None:
            check_graph(loss)
            self._uses_float16 = uses_float16(loss)
        if self._uses_float16:  # small gradients would underflow, and a scale changes no cosine
            taken = scaled_gradient_of(loss, value, self._watched, title)
        else:
            taken = gradient_of(loss, self._watched, title)
        gradient = [t.coalesce() if t is not None and t.is_sparse else t for t in taken]
        if self._is_on_mps:  # one copy to the CPU kernel then serves every use of the gradient
            gradient = to_host(gradient)
        return _Cell(label, batch.number, value, len(rows), self._sketcher(gradient)), gradient
