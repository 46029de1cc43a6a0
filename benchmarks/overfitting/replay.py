"""Feeds recorded readings to the level search, under any rule and settings."""

import dataclasses
import json
import statistics
from pathlib import Path

from benchmarks.overfitting.plan import Case
from floodingx_ext import LevelResult, LevelSearch, Reading
from floodingx_ext._flooding import Threshold, rule_threshold
from floodingx_ext.data._named import DATASETS


@dataclasses.dataclass(frozen=True)
class Curve:
    case: Case
    seed: int
    columns: dict[str, list[float]]

    @classmethod
    def load(cls, results: Path, case: Case, seed: int) -> "Curve":
        return cls(case, seed, json.loads((results / f"{case.name}-seed{seed}.json").read_text()))

    def threshold(self, rule: str) -> Threshold:
        return rule_threshold(rule, len(DATASETS[self.case.dataset].classes))

    def readings(self, stride: int = 1, probe_batches: int = 8) -> list[Reading]:
        """Return what a run would have read that probed ``stride`` times less often."""
        columns = self.columns
        names = (
            ("accordance", "standard_error")
            if probe_batches == 8
            else ("half_accordance", "half_error")
        )
        return [
            Reading(
                int(columns["step"][index]),
                statistics.fmean(columns["raw_loss"][index - stride + 1 : index + 1]),
                columns[names[0]][index],
                columns[names[1]][index],
                columns["validation_loss"][index],
            )
            for index in range(stride - 1, len(columns["step"]), stride)
        ]

    def validation_turn(self) -> Reading:
        return min(self.readings(), key=lambda reading: reading.validation_loss or 0)


def search_result(curve: Curve, rule: str) -> LevelResult:
    """Return what find-level does, which sees the whole curve."""
    search = LevelSearch(threshold=curve.threshold(rule))
    for reading in curve.readings():
        search.update(**vars(dataclasses.replace(reading, validation_loss=None)))
    return search.result()


def start_of_flooding(
    curve: Curve, rule: str, stride: int = 1, probe_batches: int = 8, patience: int = 2
) -> LevelResult | None:
    """Return what one run would settle on. Until it does, it trains as the recorded run did."""
    search = LevelSearch(patience, threshold=curve.threshold(rule))
    for reading in curve.readings(stride, probe_batches):
        search.update(**dataclasses.asdict(reading))
        if (result := search.result()).is_settled:
            return result
    return None
