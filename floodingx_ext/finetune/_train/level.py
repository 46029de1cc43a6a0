"""What a run's log says about flooding."""

from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext._flooding import LevelResult, LevelSearch, Reading, rule_threshold
from floodingx_ext.finetune._train.settings import Settings

Log = Sequence[Mapping[str, Any]]


def readings_in(log: Log) -> list[Reading]:
    extras = ("standard_error", "validation_loss", "guessing_loss")
    return [
        Reading(event["step"], event["raw_loss"], event["accordance"], *map(event.get, extras))
        for event in log
        if event["event"] == "reading"
    ]


def first_turn(log: Log, search: LevelSearch) -> LevelResult:
    """Give ``search`` the readings up to the turn, since later ones could overturn it."""
    for reading in readings_in(log):
        search.update(**vars(reading))
        if search.result().has_turned:
            break
    return search.result()


def level_in(log: Log, settings: Settings, classes: int) -> dict[str, Any]:
    """Return what a first run finds, which ends at the turn."""
    search = LevelSearch(settings.patience, threshold=rule_threshold(settings.rule, classes))
    return summary_of(first_turn(log, search))


def summary_of(result: LevelResult) -> dict[str, Any]:
    return {key: value for key, value in vars(result).items() if key != "history"}


def reversed_steps(log: Log) -> int:
    """Count the steps that flooding reversed. Each line gives their share since the line before."""
    lines = [event for event in log if event["event"] == "train"]
    starts = [0, *(event["step"] for event in lines)]
    return sum(
        round((event.get("reversed_share") or 0) * (event["step"] - start))
        for event, start in zip(lines, starts, strict=False)
    )
