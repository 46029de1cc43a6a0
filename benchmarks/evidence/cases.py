"""Carries out the cases. Each leaves a result file that holds none of the data's texts."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from floodingx_ext.finetune import FIRST_RUN, TWO_RUNS, StoredRun, reversed_steps, train
from floodingx_ext.robustness import compare

Result = dict[str, Any]

SEEDS = {"fp32": (1, 2, 3), "bf16": (1, 3)}
_SINGLE_SEED = 1
LEVELS = (0.02, 0.1, 0.3)
EPOCHS = (4, 12, 36)
LEVEL_OF_LONG_RUNS = 0.1
_METHODS = (TWO_RUNS, "label-smoothing")
_EXAMPLES = 400
_TRAINING = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "rows": 8000,
    "validation_rows": 256,
    "epochs": EPOCHS[0],
    "learning_rate": 1e-4,
    "group_by_length": True,
    "precision": "bf16",
}


@dataclasses.dataclass(frozen=True)
class Cases:
    data_dir: Path | None
    work: Path  # for the models and the attacks, which resume after a kill

    def by_name(self) -> dict[str, Callable[[], Result]]:
        return {
            "methods-fp32": lambda: self._methods("methods-fp32", "fp32"),
            "methods": lambda: self._methods("methods", "bf16"),
            "levels": self._levels,
            "lengths": self._lengths,
            "pair": self._pair,
        }

    def _methods(self, name: str, precision: str) -> Result:
        seeds, training = SEEDS[precision], _TRAINING | {"precision": precision}
        verdict = self._verdict(name, methods=_METHODS, seeds=seeds, **training)
        searches = [_readings(self._compared(TWO_RUNS, seed, name) / FIRST_RUN) for seed in seeds]
        return verdict | {"searches": searches}

    def _levels(self) -> Result:
        models = {"plain": self._compared("plain"), "Flooding-X": self._compared(TWO_RUNS)}
        models |= {f"fixed {level}": self._trained(EPOCHS[0], level) for level in LEVELS}
        return self._judged("levels", models)

    def _lengths(self) -> Result:
        models = {"long plain": self._trained(EPOCHS[-1]), "plain": self._compared("plain")}
        models |= {f"flooded {n} epochs": self._trained(n, LEVEL_OF_LONG_RUNS) for n in EPOCHS}
        return self._judged("lengths", models)

    def _pair(self) -> Result:
        """Compare the two longest runs alone, as a user with two models would."""
        flooded = self._trained(EPOCHS[-1], LEVEL_OF_LONG_RUNS)
        return self._judged("pair", {"long plain": self._trained(EPOCHS[-1]), "flooded": flooded})

    def _compared(self, method: str, seed: int = _SINGLE_SEED, case: str = "methods") -> Path:
        """Return a model that the comparison of the methods has trained."""
        return self.work / case / "sst2" / f"{method}-seed{seed}" / "model"

    def _trained(self, epochs: int, level: float | None = None) -> Path:
        output = self.work / "models" / f"{epochs}-epochs-{level or 'plain'}"
        options: Result = self._data() | _TRAINING | {"epochs": epochs, "seed": _SINGLE_SEED}
        method = "flooding" if level else "plain"
        return train(method=method, level=level, output=output, **options).output

    def _judged(self, name: str, models: Mapping[str, Path]) -> Result:
        courses = {title: _course(model) for title, model in models.items()}
        return self._verdict(name, models=models) | {"training": courses}

    def _verdict(self, name: str, **options: Any) -> Result:
        options["attacks"] = ("wordnet-swap", "char-edit")  # as the plan has it
        page = compare(**self._data(), examples=_EXAMPLES, output=self.work / name, **options).page
        verdict: Result = json.loads(page.with_suffix(".json").read_text())
        return verdict

    def _data(self) -> dict[str, Any]:
        return {"dataset": "sst2", "data_dir": self.data_dir}


def _readings(run: Path) -> list[dict[str, Any]]:
    readings: list[dict[str, Any]] = StoredRun(run).result()["readings"]
    return readings


def _course(run: Path) -> Result:
    log = StoredRun(run).events()
    lines = [event for event in log if event["event"] == "train"]
    return {
        "steps": lines[-1]["step"],
        "reversed_steps": reversed_steps(log),
        "final_loss": lines[-1]["raw_loss"],
    }
