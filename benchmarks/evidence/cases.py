"""Carries out the cases. Each leaves a result file that holds none of the data's texts."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from floodingx_ext._runs import Team, choose_device
from floodingx_ext.data import DataSource, load_splits
from floodingx_ext.finetune import (
    FIRST_RUN,
    TWO_RUNS,
    Settings,
    StoredRun,
    fields_in,
    reversed_steps,
    run_training,
    train,
)
from floodingx_ext.finetune._methods.flooding import FixedFlooding
from floodingx_ext.finetune._methods.plain import Event
from floodingx_ext.finetune._settings import make_settings
from floodingx_ext.robustness import compare

Result = dict[str, Any]

SEEDS = (1, 2, 3)
LEVELS = (0.02, 0.1, 0.3)
EPOCHS = (4, 12, 36)
LEVEL_OF_LONG_RUN = 0.1
_STEPS_PER_EPOCH = 250
_EXAMPLES = 400
_TRAINING = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "rows": 8000,
    "validation_rows": 256,
    "epochs": EPOCHS[0],
    "learning_rate": 1e-4,
    "group_by_length": True,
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
        searches = [_readings(self._model(TWO_RUNS, seed) / FIRST_RUN) for seed in SEEDS]
        return verdict | {"searches": searches}

    def _levels(self) -> Result:
        models = {"plain": self._model("plain"), "found": self._model(TWO_RUNS)}
        models |= {f"level-{level}": self._flooded(level) for level in LEVELS}
        courses = {name: _course(run, EPOCHS[0]) for name, run in models.items()}
        return self._verdict("levels", models=models) | {"training": courses}

    def _lengths(self) -> Result:
        run, plain = self._long_run(), self._model("plain")
        models, courses = {"plain": plain}, {"plain": _course(plain, EPOCHS[0])}
        for epochs in EPOCHS:
            models[f"{epochs}-epochs"] = _snapshot(run, epochs)
            courses[f"{epochs}-epochs"] = _course(run, epochs)
        return self._verdict("lengths", models=models) | {"training": courses}

    def _model(self, method: str, seed: int = SEEDS[0]) -> Path:
        """Return a model that the first case has trained."""
        return self.work / "methods" / "sst2" / f"{method}-seed{seed}" / "model"

    def _flooded(self, level: float) -> Path:
        output = self.work / "models" / f"level-{level}"
        return train(level=level, seed=SEEDS[0], output=output, **self._data(), **_TRAINING).output

    def _long_run(self) -> Path:
        output = self.work / "models" / "long"

        class FloodingWithSnapshots(FixedFlooding):
            def finish_step(self, step: int, loss: float) -> list[Event]:
                epochs, rest = divmod(step, _STEPS_PER_EPOCH)
                if epochs in EPOCHS and not rest:
                    self.classifier.model.save_pretrained(_snapshot(output, epochs))
                    self.classifier.tokenizer.save_pretrained(_snapshot(output, epochs))
                return super().finish_step(step, loss)

        options = self._data() | _TRAINING | {"epochs": EPOCHS[-1], "seed": SEEDS[0]}
        options |= {"method": "flooding", "level": LEVEL_OF_LONG_RUN}
        run_training(
            make_settings(**fields_in(options, Settings)),
            load_splits(DataSource.of(None, None, options)),
            output,
            Team(choose_device(None)),
            method_type=FloodingWithSnapshots,
        )
        return output

    def _verdict(self, name: str, **options: Any) -> Result:
        page = compare(**self._data(), examples=_EXAMPLES, output=self.work / name, **options).page
        verdict: Result = json.loads(page.with_suffix(".json").read_text())
        return verdict

    def _data(self) -> dict[str, Any]:
        return {"dataset": "sst2", "data_dir": self.data_dir}


def _readings(run: Path) -> list[dict[str, Any]]:
    readings: list[dict[str, Any]] = StoredRun(run).result()["readings"]
    return readings


def _snapshot(run: Path, epochs: int) -> Path:
    return run.with_name(f"{run.name}-{epochs}-epochs")


def _course(run: Path, epochs: int) -> Result:
    log = [event for event in StoredRun(run).events() if event["epoch"] <= epochs]
    last = [event for event in log if event["event"] == "train"][-1]
    return {"steps": last["step"], "reversed_steps": reversed_steps(log), "loss": last["raw_loss"]}
