"""What a run's log says about flooding."""

from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext._flooding import LevelResult, Losses, Reading, level_by_any_rule, level_by_rule

Log = Sequence[Mapping[str, Any]]


def readings_in(log: Log) -> list[Reading]:
    extras = ("standard_error", "validation_loss", "guessing_loss")
    return [
        Reading(event["step"], event["raw_loss"], event["accordance"], *map(event.get, extras))
        for event in log
        if event["event"] == "reading"
    ]


def level_by_accordance(
    readings: Sequence[Reading], rule: str, patience: int, classes: int
) -> dict[str, Any]:
    """Return the level that a rule on accordance gives, if any."""
    name, result = level_by_any_rule(readings, [], 0.0, rule, patience, classes)
    if result.source == "accordance":
        return _stored(result) | {"rule": name}
    return _stored(level_by_rule(readings, rule, patience, classes))


def choose_level(log: Log, scored: Log, rule: str, patience: int, classes: int) -> dict[str, Any]:
    """Return a level for an unflooded run. Validation loss comes from the log ``scored`` alone."""
    losses = [
        Losses(reading.step, reading.loss, reading.validation_loss)
        for reading in readings_in(scored)
        if reading.validation_loss is not None
    ]
    training = [e["raw_loss"] for e in log if e["event"] == "train" and e["raw_loss"] is not None]
    name, result = level_by_any_rule(
        readings_in(log), losses, training[-1], rule, patience, classes
    )
    return _stored(result) | {"rule": name}


def _stored(result: LevelResult) -> dict[str, Any]:
    return summary_of(result) | {"threshold": result.threshold}


def summary_of(result: LevelResult) -> dict[str, Any]:
    return {key: getattr(result, key) for key in ("source", "level", "low", "high", "explanation")}


def reversed_steps(log: Log) -> int:
    """Count the steps that flooding reversed. Each line gives their share since the line before."""
    lines = [event for event in log if event["event"] == "train"]
    starts = [0, *(event["step"] for event in lines)]
    return sum(
        round((event.get("reversed_share") or 0) * (event["step"] - start))
        for event, start in zip(lines, starts, strict=False)
    )
