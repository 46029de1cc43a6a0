"""A flood level from the log of any unflooded run, by the first rule that gives one."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext._training import LevelResult, LevelSearch, Reading
from floodingx_ext.finetune._settings import rule_threshold

Log = Sequence[Mapping[str, Any]]

_FALLBACK_RULE = "three-quarters"


def readings_in(log: Log) -> list[Reading]:
    extras = ("standard_error", "validation_loss")
    return [
        Reading(event["step"], event["raw_loss"], event["accordance"], *map(event.get, extras))
        for event in log
        if event["event"] == "reading"
    ]


def choose_level(log: Log, rule: str, patience: int, classes: int) -> dict[str, Any]:
    """Try ``rule``, the three-quarters rule, the lowest validation loss, and the final loss."""
    readings, objections = readings_in(log), list[str]()
    unvalidated = [dataclasses.replace(r, validation_loss=None) for r in readings]
    for name in dict.fromkeys((rule, _FALLBACK_RULE)):
        result = _replayed(unvalidated, patience, rule_threshold(name, classes))
        if result.source is not None:
            return _choice(result, name, [*objections, f"The {name} rule gave the level:"])
        objections.append(f"The {name} rule gave no level: {result.explanation}")
    losses = _losses(log, readings)
    result = _replayed(losses, patience, 0)
    if result.source is not None:
        note = "The level is the training loss where validation loss was lowest."
        return _choice(dataclasses.replace(result, explanation=note), "validation-loss", objections)
    last = [e["raw_loss"] for e in log if e["event"] == "train" and e["raw_loss"] is not None][-1]
    note = (
        "Validation loss had no minimum either, so the level is the final training loss. The "
        "model had not begun to overfit, and few steps will be flooded: try more epochs."
    )
    result = LevelResult("training loss", last, last, last, note, ())
    return _choice(result, "final-loss", objections)


def _losses(log: Log, readings: Sequence[Reading]) -> list[Reading]:
    """Return training and validation loss side by side, with an accordance that never turns."""
    if any(reading.validation_loss is not None for reading in readings):
        return [dataclasses.replace(reading, accordance=-1) for reading in readings]
    training = {event["step"]: event["raw_loss"] for event in log if event["event"] == "train"}
    return [
        Reading(event["step"], training[event["step"]], -1, None, event["validation_loss"])
        for event in log
        if event["event"] == "validation" and training.get(event["step"]) is not None
    ]


def _replayed(readings: Sequence[Reading], patience: int, threshold: float) -> LevelResult:
    search = LevelSearch(patience, threshold=threshold)
    for reading in readings:
        search.update(**vars(reading))
    return search.result()


def _choice(result: LevelResult, rule: str, remarks: Sequence[str]) -> dict[str, Any]:
    figures = {key: getattr(result, key) for key in ("source", "level", "low", "high", "threshold")}
    return {**figures, "rule": rule, "explanation": " ".join([*remarks, result.explanation])}


def reversed_steps(log: Log) -> int:
    """Count the steps that flooding reversed. Each line gives their share since the line before."""
    lines = [event for event in log if event["event"] == "train"]
    starts = [0, *(event["step"] for event in lines)]
    return sum(
        round((event.get("reversed_share") or 0) * (event["step"] - start))
        for event, start in zip(lines, starts, strict=False)
    )
