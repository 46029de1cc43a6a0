"""Carries out the cases. Each leaves a result file that holds none of the data's texts."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from floodingx_ext.finetune import FIRST_RUN, TWO_RUNS, StoredRun, find_level, reversed_steps, train
from floodingx_ext.robustness import compare

Result = dict[str, Any]

SEEDS = (1, 2, 3)
LEVELS = (0.02, 0.1, 0.3)
EPOCHS = (4, 12, 36)
LEVEL_OF_LONG_RUNS = 0.1
SEARCHED_EPOCHS = 12  # long enough to show where the paper's rule turns
_STEPS_PER_EPOCH = 250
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
        return {"methods": self._methods, "levels": self._levels, "lengths": self._lengths}

    def _methods(self) -> Result:
        methods = [TWO_RUNS, "label-smoothing"]
        verdict = self._verdict("methods", methods=methods, seeds=SEEDS, **_TRAINING)
        searches = [_readings(self._compared(TWO_RUNS, seed) / FIRST_RUN) for seed in SEEDS]
        return verdict | {"searches": searches}

    def _levels(self) -> Result:
        models = {"plain": self._trained(EPOCHS[0]), "found": self._compared(TWO_RUNS)}
        models |= {f"level-{level}": self._trained(EPOCHS[0], level) for level in LEVELS}
        return self._judged("levels", models)

    def _lengths(self) -> Result:
        results = {}
        for epochs in EPOCHS:
            flooded = self._trained(epochs, LEVEL_OF_LONG_RUNS)
            models = {"plain": self._trained(epochs), "flooded": flooded}
            results[str(epochs)] = self._judged(f"{epochs}-epochs", models)
        return {"by_epochs": results, "search": _readings(self._trained(SEARCHED_EPOCHS))}

    def _compared(self, method: str, seed: int = SEEDS[0]) -> Path:
        """Return a model that the first case has trained."""
        return self.work / "methods" / "sst2" / f"{method}-seed{seed}" / "model"

    def _trained(self, epochs: int, level: float | None = None) -> Path:
        if level is None and epochs == EPOCHS[0]:
            return self._compared("plain")
        output = self.work / "models" / f"{epochs}-epochs-{level or 'plain'}"
        options = self._data() | _TRAINING | {"epochs": epochs, "seed": SEEDS[0], "output": output}
        if level is None and epochs == SEARCHED_EPOCHS:  # a search trains as plain does
            return find_level(probe_every=_STEPS_PER_EPOCH, **options).output
        return train(method="flooding" if level else "plain", level=level, **options).output

    def _judged(self, name: str, models: Mapping[str, Path]) -> Result:
        courses = {title: _course(model) for title, model in models.items()}
        return self._verdict(name, models=models) | {"training": courses}

    def _verdict(self, name: str, **options: Any) -> Result:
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
        "flooded_by_step": next((e["step"] for e in lines if e.get("reversed_share")), None),
        "final_loss": lines[-1]["raw_loss"],
    }
