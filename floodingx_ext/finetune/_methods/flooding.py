"""Flooding at a given level, Flooding-X, and the unflooded run that searches for a level."""

import dataclasses
import math
import sys
from typing import Any

from torch import Tensor

from floodingx_ext._level_search import LevelResult, LevelSearch
from floodingx_ext._one_run import PROBES_PER_EPOCH, Flooding
from floodingx_ext.finetune._classifier import Batch
from floodingx_ext.finetune._job import Job
from floodingx_ext.finetune._methods.plain import Event, Method
from floodingx_ext.finetune._schedule import Schedule
from floodingx_ext.finetune._settings import rule_threshold

_FP16_PROBE_SCALE = 1024  # keeps small gradients from vanishing, and changes no cosine
_STEPS_PER_PROBED_BATCH = 14  # a probed batch costs a little over a step, so under 10% in all
_LEAST_READINGS, _LEAST_READINGS_OF_A_SEARCH = 10, 16  # see docs/overfitting.md


def default_probe_every(schedule: Schedule, probe_batches: int) -> int:
    """Four times an epoch, or as often as is cheap. A short run pays more, for enough readings."""
    cheap = max(
        schedule.steps_per_epoch // PROBES_PER_EPOCH, _STEPS_PER_PROBED_BATCH * probe_batches
    )
    return max(min(cheap, schedule.steps // _LEAST_READINGS), 1)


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
    """Probes accordance as it trains, and floods from the moment that it has turned."""

    def _make_flooding(self) -> Flooding:
        return self._probing(self.settings.patience)

    def _probing(self, patience: int) -> Flooding:
        self.probe_every = self.settings.probe_every or self._default_probe_every()
        return Flooding(
            self.classifier.model,
            "auto",
            loss_fn=self.probe_loss,
            batches=self.draw_batches(self.settings.probe_batches),
            probe_every=self.probe_every,
            probe_batches=self.settings.probe_batches,
            patience=patience,
            threshold=self._threshold,
        )

    def _default_probe_every(self) -> int:
        return default_probe_every(self.job.schedule, self.settings.probe_batches)

    @property
    def _threshold(self) -> float:
        return rule_threshold(self.settings.rule, len(self.job.splits.classes))

    def draw_batches(self, count: int) -> list[Batch]:
        train = self.job.splits.train
        rows = self.job.schedule.shuffled("probe", self.job.team.rank)
        size = max(min(self.job.rows_per_pass, math.ceil(len(rows) / count)), 1)
        rows = rows[: size * count]
        return [
            self.classifier.encode(train, rows[i : i + size]) for i in range(0, len(rows), size)
        ]

    def probe_loss(self, batch: Batch) -> Tensor:
        loss = self.classifier.loss(batch)
        return loss * _FP16_PROBE_SCALE if self.classifier.scaler.is_enabled() else loss

    def finish_step(self, step: int, loss: float) -> list[Event]:
        was_searching = self.flooding.level is None
        self.flooding.reverse_gradients(loss)
        if not was_searching or step % self.probe_every:
            return []
        result = self.flooding.search.result()
        if not result.history or (reading := result.history[-1]).step != step:
            return []
        events: list[Event] = [
            {
                "event": "reading",
                "raw_loss": reading.loss,
                "accordance": reading.accordance,
                "standard_error": reading.standard_error,
            }
        ]
        if self.flooding.level is not None:
            events.append({"event": "level", **_summary(result)})
        return events

    def outcome(self) -> dict[str, Any]:
        return {**super().outcome(), "search": _summary(self.flooding.search.result())}


class Search(FloodingX):
    """Takes the readings that Flooding-X would, adds validation loss, and never floods."""

    validates_itself = True

    def _make_flooding(self) -> Flooding:
        self.search = LevelSearch(self.settings.patience, threshold=self._threshold)
        return self._probing(patience=sys.maxsize)

    def _default_probe_every(self) -> int:
        schedule = self.job.schedule
        quarter_epoch = schedule.steps_per_epoch // PROBES_PER_EPOCH
        return max(min(quarter_epoch, schedule.steps // _LEAST_READINGS_OF_A_SEARCH), 1)

    def finish_step(self, step: int, loss: float) -> list[Event]:
        events = super().finish_step(step, loss)
        for reading in events:
            reading |= self.job.validate()
            validation_loss = reading["validation_loss"]
            self.search.update(
                step,
                reading["raw_loss"],
                reading["accordance"],
                standard_error=reading["standard_error"],
                validation_loss=validation_loss if math.isfinite(validation_loss) else None,
            )
        return events

    def metrics(self) -> dict[str, float]:
        return {}

    def outcome(self) -> dict[str, Any]:
        result = self.search.result()
        readings = list(map(dataclasses.asdict, result.history))
        return {"search": {**_summary(result), "threshold": self._threshold}, "readings": readings}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "search": self.search.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.search.load_state_dict(state["search"])


def _summary(result: LevelResult) -> dict[str, Any]:
    return {key: getattr(result, key) for key in ("source", "level", "low", "high", "explanation")}
