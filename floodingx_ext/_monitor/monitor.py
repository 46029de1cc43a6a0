"""The monitor that users hold: it follows the loop's steps, and reports their accordance."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._accordance import Label, Labels
from floodingx_ext._model import Groups, Patterns, Trail, names_by_group, watched_parameters
from floodingx_ext._monitor import fsdp
from floodingx_ext._monitor.backward import BackwardPass
from floodingx_ext._monitor.calls import tensors_in
from floodingx_ext._monitor.foreign import Promise, checked_trust
from floodingx_ext._monitor.halves import Halves
from floodingx_ext._monitor.labels import labels_and_shape
from floodingx_ext._monitor.plan import Plan
from floodingx_ext._monitor.private import require_private_names
from floodingx_ext._monitor.products import Titles
from floodingx_ext._monitor.readings import Readings
from floodingx_ext._monitor.rows import Batch
from floodingx_ext._monitor.step import Step
from floodingx_ext._monitor.watched import Contents, Watched
from floodingx_ext._monitor.watcher import Watcher
from floodingx_ext._utils import check_model, checked_count, wrappers_of

_NAMES_SHOWN = 3


class AccordanceMonitor:
    """Measures accordance from a loop's own forward and backward pass, and changes neither.

    A class's gradient is the part of the batch's gradient that enters through that class's rows of
    the model's outputs. A step's accordance is the mean cosine between two classes' gradients.

    ``every`` measures one step in so many. ``parameters`` holds the names, prefixes or patterns of
    those to watch. ``groups`` adds the accordance of each of the ``"layers"``, or of each entry of
    a dict such as ``{"head": "classifier"}``, and ``class_pairs`` that of every two classes. With
    ``keep_gradients``, :attr:`grads` and :attr:`labels` hold the last step's gradients.
    ``denoise`` adds the cosine between the classes' true mean gradients, which does not shrink with
    the batch size, and the gradient noise scale. It needs many steps between two :meth:`metrics`.
    ``trust`` says of each ``autograd.Function``, by its name, that it is ``"repeatable"`` or
    ``"rowwise"``.

    >>> model, x, y = torch.nn.Linear(1, 1), torch.ones(2, 1), torch.tensor([0.0, 1.0])
    >>> monitor = AccordanceMonitor(model)
    >>> with monitor(y):
    ...     torch.nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y).backward()
    >>> {name: round(value, 6) for name, value in monitor.metrics().items()}
    {'accordance': -1.0, 'measured_steps': 1, 'skipped_steps': 0}
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        every: int = 1,
        parameters: Patterns | None = None,
        groups: Groups | None = None,
        class_pairs: bool = False,
        keep_gradients: bool = False,
        denoise: bool = False,
        trust: Mapping[str, Promise] | None = None,
    ):
        check_model(model)
        require_private_names()
        self._trust = checked_trust(trust)
        self._model = wrappers_of(model)[-1]
        self._every = checked_count(every, "every", least=1)
        is_listed = parameters is None or isinstance(parameters, str)
        self._patterns = parameters if is_listed else list(parameters or ())
        self._groups, self._with_pairs, self._keeps = groups, class_pairs, keep_gradients
        self._watched: dict[str, Tensor] = {}
        self._contents = Contents(set(), {}, set())
        self._sharded: dict[str, torch.nn.Module] = {}
        self._shards = fsdp.Shards()
        self._find_parameters()
        self._trail, self._readings = Trail(reads_shards=True), Readings(class_pairs, denoise)
        self._halves = Halves() if denoise else None
        self._steps = 0  # that have begun
        self._is_open = self._is_inside = self._has_joined = self._has_warned = False
        self._goes_on: bool | None = None  # what the last block said of its step
        self._step: Step | None = None  # the open one, if it is measured
        self._kept: dict[Label, dict[str, Tensor | None]] = {}
        self._ways: dict[str, list[str]] = {}
        #: The mean cosine of every two classes, over the steps of the last :meth:`metrics`.
        self.class_pairs: dict[Any, dict[Any, float]] | None = None
        #: With ``denoise``, the standard error of each of :attr:`class_pairs`.
        self.class_pair_errors: dict[Any, dict[Any, float]] | None = None
        #: The mean norm of each class's part of ``.grad``, without a ``GradScaler``'s factor.
        self.class_norms: dict[Any, float] = {}

    @contextlib.contextmanager
    def __call__(self, labels: Labels, *, ends_step: bool | None = None) -> Iterator[None]:
        """Watch the forward and backward pass of a batch whose rows or tokens have these labels.

        Blocks whose gradients add up in ``.grad`` form one step. The monitor finds that out after
        the fact, unless ``ends_step`` says whether this micro-batch is its step's last.
        """
        if self._is_inside:
            raise RuntimeError("The monitor is already watching. Do not nest its blocks.")
        if not torch.is_grad_enabled():  # as in a loop that also serves for validation
            yield
            return
        if not (self._is_open and (self._goes_on or self._trail.goes_on())):
            self._begin_step(holds=ends_step is False)
        self._is_inside, is_held_back = True, False
        holds_back = self._shards.watch(self._model, self._trail) if self._sharded else None
        try:
            if (watcher := self._watcher(labels, ends_step)) is None:
                yield
                self._mark()
            else:
                with watcher.watching():
                    yield
            is_held_back = holds_back is not None and holds_back()
        except BaseException:
            self._drop_step()
            raise
        finally:
            self._is_inside = False
            self._goes_on = is_held_back if ends_step is None else not ends_step
        if ends_step:
            self._end_step()

    @property
    def labels(self) -> list[Label]:
        """The sorted classes of the last step, or none if it was not measured."""
        return list(self._gradients())

    @property
    def grads(self) -> list[dict[str, Tensor | None]]:
        """One gradient for each of :attr:`labels`, by the parameters' names."""
        return [dict(gradient) for gradient in self._gradients().values()]

    def metrics(self) -> dict[str, float]:
        """Return means over the steps since the last call. This waits for the device once."""
        if not (self._is_inside or self._goes_on):
            self._end_step()
        self._readings.raise_failure()
        readings, self._readings = self._readings, Readings(self._with_pairs, bool(self._halves))
        self.class_norms = readings.class_norms()
        if self._with_pairs:
            self.class_pairs, self.class_pair_errors = readings.class_pairs()
        return readings.metrics(self._group_titles)

    def explain(self) -> str:
        """Say which way each parameter took in the last measured backward pass, and why."""
        lines = []
        for way, names in self._ways.items():
            shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
            lines.append(f"{len(names)} of {len(self._watched)} parameters {way}: {shown}")
        return "\n".join(lines) or "No backward pass has been measured yet."

    def _mark(self) -> None:
        self._trail.mark(self._shards.of(self._model) if self._sharded else self._parameters)

    def _gradients(self) -> dict[Label, dict[str, Tensor | None]]:
        if not self._keeps:
            raise ValueError("The monitor holds no gradients. Make it with keep_gradients=True.")
        return self._by_class(self._step) if self._step else self._kept

    def _by_class(self, step: Step) -> dict[Label, dict[str, Tensor | None]]:
        return self._halves.joined(step.gradients()) if self._halves else step.gradients()

    def _find_parameters(self) -> None:
        """A run may freeze or unfreeze parameters at any step."""
        earlier, self._contents = self._contents, Contents.of(self._model)
        if self._watched and earlier.parameters == self._contents.parameters:
            return
        before, self._watched = self._watched, {}
        self._sharded = fsdp.sharded_modules(self._model)
        self._watched = watched_parameters(self._model, self._patterns, bool(self._sharded))
        self._parameters = list(self._watched.values())
        if before.keys() != self._watched.keys():
            names, known = list(self._watched), [name for name, _ in self._model.named_parameters()]
            members = {} if self._groups is None else names_by_group(names, self._groups, known)
            self._group_titles = list(members)
            self._titles: dict[str, Titles] = dict.fromkeys(names, ())
            for title, own in members.items():
                for name in own:
                    self._titles[name] += (title,)

    def _begin_step(self, holds: bool) -> None:
        self._end_step()
        self._kept = {}
        if self._steps % self._every == 0:
            self._find_parameters()
            self._under_watch = Watched(
                self._model, self._contents, self._watched, self._trust, self._sharded
            )
            self._step = Step(self._watched, self._titles, holds or self._keeps or self._has_joined)
        self._steps += 1
        self._is_open = True

    def _end_step(self) -> None:
        step, self._step, self._is_open = self._step, None, False
        if step is not None:
            with torch.no_grad():
                products = step.products()
            labels, counts = step.labels, None
            if self._halves:
                labels, counts = list(map(self._halves.class_of, labels)), step.counts()
            self._readings.add(labels, products, step.checks, counts, step.loss_scale)
            self._kept = self._by_class(step) if self._keeps else {}

    def _drop_step(self) -> None:
        self._readings.skipped += self._step is not None
        self._step = None

    def _watcher(self, labels: Labels, ends_step: bool | None) -> Watcher | None:
        if self._step is None:
            return None
        values, shape = labels_and_shape(labels)
        if self._halves and len(shape) > 1:
            raise ValueError(
                "denoise needs a label for each row, because the tokens of a row do not have "
                "independent noise. Give the monitor one label for each row, or leave denoise out."
            )
        batch = Batch(self._halves.of(values) if self._halves else values, shape)
        passes = 0

        def step_for() -> Step | None:
            nonlocal passes
            passes += 1
            is_stated = passes == 1 and self._goes_on
            if self._step and self._step.passes and not (is_stated or self._trail.goes_on()):
                self._begin_step(holds=ends_step is False)  # .grad was cleared inside the block
            if self._step and self._step.passes and not self._step.holds:
                self._has_joined = True  # too late for this step, whose first parts are gone
                self._drop_step()
            if self._step:
                self._step.batches.add(batch)
            return self._step

        def after_backward(measured: BackwardPass | None) -> None:
            self._mark()
            if measured is not None:
                self._ways = _ways(measured.plan, list(self._watched))
                self._tell_the_cost(measured.plan, len(batch.labels))

        return Watcher(self._under_watch, batch, tensors_in(labels), step_for, after_backward)

    def _tell_the_cost(self, plan: Plan, classes: int) -> None:
        if plan.slow and classes > 1 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The monitor takes {classes} more backward passes in this step, one for each "
                f"class, for {len(plan.slow)} of {len(self._watched)} parameters, because "
                f"{next(iter(plan.slow.values()))}. The numbers are exact. To pay that less often, "
                f"pass every={10 * self._every}. monitor.explain() names the parameters.",
                stacklevel=2,
            )


def _ways(plan: Plan, names: list[str]) -> dict[str, list[str]]:
    ways = defaultdict(list)
    for name in names:
        if name in plan.uses:
            ways["take the fast way"].append(name)
        elif name in plan.slow:
            ways[f"take one masked pass for each class, because {plan.slow[name]}"].append(name)
        else:
            ways["get no gradient through the rows of the model's outputs"].append(name)
    return ways
