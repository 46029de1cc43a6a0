"""Flooding at a given level, Flooding-X, and the unflooded run that searches for a level."""

import dataclasses
import math
from typing import Any

import torch

from floodingx_ext._flooding import Flooding, LevelSearch, Prober, Reading, probe_interval
from floodingx_ext.finetune._train.job import Job
from floodingx_ext.finetune._train.level import summary_of
from floodingx_ext.finetune._train.methods.plain import Event, Method
from floodingx_ext.finetune._train.probing import probe_loss, probe_rows
from floodingx_ext.finetune._train.schedule import Schedule

_STEPS_PER_PROBED_BATCH = 14  # a probed batch costs a little over a step, so under 10% in all
_LEAST_READINGS, _LEAST_READINGS_OF_A_SEARCH = 10, 16  # see docs/flood-level.md


def default_probe_every(schedule: Schedule, probe_batches: int) -> int:
    """Four times an epoch, or as often as is cheap. A short run pays more, for enough readings."""
    cheap, enough = _STEPS_PER_PROBED_BATCH * probe_batches, schedule.steps // _LEAST_READINGS
    return probe_interval(schedule.steps_per_epoch, least=cheap, most=enough)


class FixedFlooding(Method):
    def __init__(self, job: Job):
        super().__init__(job)
        self.flooding = self._make_flooding()

    def _make_flooding(self) -> Flooding:
        assert self.settings.level is not None
        return Flooding(self.classifier.model, self.settings.level)

    def finish_step(self, step: int, loss: float) -> list[Event]:
        self.flooding.reverse_gradients(loss)
        return []

    def metrics(self) -> dict[str, float]:
        return self.flooding.metrics()

    def outcome(self) -> dict[str, Any]:
        return {"flood_level": self.flooding.level}

    def state_dict(self) -> dict[str, Any]:
        return {"flooding": self.flooding.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.flooding.load_state_dict(state["flooding"])


class FloodingX(FixedFlooding):
    """Probes accordance as it trains, and floods from the moment that its level has settled."""

    def _make_flooding(self) -> Flooding:
        settings, schedule = self.settings, self.job.schedule
        return Flooding(
            self.classifier.model,
            "auto",
            loss_fn=probe_loss(self.job),
            batches=probe_rows(self.job),
            probe_every=settings.probe_every
            or default_probe_every(schedule, settings.probe_batches),
            probe_batches=settings.probe_batches,
            patience=settings.patience,
            threshold=self.job.threshold,
        )

    def finish_step(self, step: int, loss: float) -> list[Event]:
        self.flooding.reverse_gradients(loss)
        result = self.flooding.search.result()
        if not result.history or result.history[-1].step != step:
            return []
        found = [] if self.flooding.level is None else [{"event": "level", **summary_of(result)}]
        return [_event(result.history[-1]), *found]

    def outcome(self) -> dict[str, Any]:
        return {**super().outcome(), "search": summary_of(self.flooding.search.result())}


class Search(Method):
    """Takes the readings that Flooding-X would, adds validation loss, and never floods."""

    def __init__(self, job: Job):
        super().__init__(job)
        self.search = LevelSearch(job.settings.patience, threshold=job.threshold)
        enough = job.schedule.steps // _LEAST_READINGS_OF_A_SEARCH
        self.prober = Prober(
            job.classifier.model,
            probe_loss(job),
            probe_rows(job),
            job.settings.probe_batches,
            job.settings.probe_every or probe_interval(job.schedule.steps_per_epoch, most=enough),
        )

    def finish_step(self, step: int, loss: float) -> list[Event]:
        if (reading := self.prober.observe(step, torch.tensor(loss, dtype=torch.float64))) is None:
            return []
        scores = self.job.validate()
        if math.isfinite(scores["validation_loss"]):
            reading = dataclasses.replace(reading, validation_loss=scores["validation_loss"])
        self.search.update(**vars(reading))
        return [_event(reading) | scores]

    def outcome(self) -> dict[str, Any]:
        return {"search": summary_of(self.search.result())}

    def state_dict(self) -> dict[str, Any]:
        pending = {"since_probe": self.prober.since_probe}
        return {"flooding": pending, "search": self.search.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.prober.since_probe = state["flooding"]["since_probe"]
        self.search.load_state_dict(state["search"])


class FirstRun(Search):
    """A search that ends once the turn has lasted. Its learning rate is that of the full run."""

    keeps_model = False

    def is_done(self) -> bool:
        return self.search.result().has_turned


class SecondRun(FixedFlooding):
    """Floods from the first step, at the level that :meth:`adopt` gives it, if any."""

    def _make_flooding(self) -> Flooding:
        return Flooding(self.classifier.model, 0)

    def adopt(self, search: dict[str, Any], seconds: float) -> None:
        self.flooding.level = search["level"]
        self._first_run = {"search": search, "search_seconds": seconds}

    def outcome(self) -> dict[str, Any]:
        return super().outcome() | self._first_run


def _event(reading: Reading) -> Event:
    names = ("accordance", "standard_error", "guessing_loss")
    figures = {name: getattr(reading, name) for name in names}
    return {"event": "reading", "raw_loss": reading.loss, **figures}
