"""What a run's log says about flooding."""

from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext._training import LevelResult, Losses, Reading, level_by_any_rule

Log = Sequence[Mapping[str, Any]]


def readings_in(log: Log) -> list[Reading]:
    extras = ("standard_error", "validation_loss")
    return [
        Reading(event["step"], event["raw_loss"], event["accordance"], *map(event.get, extras))
        for event in log
        if event["event"] == "reading"
    ]


def choose_level(log: Log, rule: str, patience: int, classes: int) -> dict[str, Any]:
    """Return the level of an unflooded run, as its result stores it."""
    readings = readings_in(log)
    training = {e["step"]: e["raw_loss"] for e in log if e["event"] == "train"}
    training = {step: loss for step, loss in training.items() if loss is not None}
    losses = [
        Losses(r.step, r.loss, r.validation_loss) for r in readings if r.validation_loss is not None
    ] or [
        Losses(e["step"], training[e["step"]], e["validation_loss"])
        for e in log
        if e["event"] == "validation" and e["step"] in training and e["validation_loss"] is not None
    ]
    final_loss = [*training.values()][-1]
    name, result = level_by_any_rule(readings, losses, final_loss, rule, patience, classes)
    return {**summary_of(result), "threshold": result.threshold, "rule": name}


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
