"""The grids that ``table`` knows by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from floodingx_ext.finetune._train import TWO_RUNS
from floodingx_ext.robustness._attacks.kinds import SUBSTITUTES

PAPER_DATASETS = ("imdb", "ag_news", "sst2", "qnli", "mrpc")
_BASELINES = ("plain", "pgd", "freelb", "tavat", "infobert")

Options = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Preset:
    """Defaults for the options of ``table``: for all runs, for a data set, and for a method."""

    options: Options
    by_dataset: Mapping[str, Options] = dataclasses.field(default_factory=dict)
    by_method: Mapping[str, Options] = dataclasses.field(default_factory=dict)

    def for_data(self, name: str) -> dict[str, Any]:
        return {**self.options, **self.by_dataset.get(name, {})}


def _at_level(level: float) -> Options:
    return {"methods": (*_BASELINES, "flooding"), "level": level}


_SMALL: Options = {
    "methods": (*_BASELINES, "flooding-x"),
    "attacks": tuple(SUBSTITUTES.values()),
    "model": "google/bert_uncased_L-2_H-128_A-2",
    "learning_rate": 3e-4,
    "warmup": "10%",
}
PRESETS = {
    # As Flooding-X's shell scripts have it. They give no level for AG News or MRPC.
    "paper": Preset(
        {"methods": (*_BASELINES, TWO_RUNS), "epochs": 10, "validates_on_test": True}
        | {"attacks": tuple(SUBSTITUTES), "examples": 1000}
        | {"candidates": 48, "use_version": 4, "column": "both"},
        {
            "imdb": {"batch_size": 16, **_at_level(0.02)},  # its test rows are sorted by label
            "ag_news": {"batch_size": 16, "shuffle": False},
            "sst2": {"shuffle": False, **_at_level(0.1)},
            "qnli": {"batch_size": 16, "shuffle": False, **_at_level(0.036)},
            "mrpc": {"batch_size": 16, "shuffle": False},
        },
        {"pgd": {"adv_steps": 10}, "tavat": {"adv_steps": 5}, "infobert": {"adv_steps": 2}},
    ),
    "small": Preset(
        {**_SMALL, "examples": 100, "epochs": 10, "max_length": 64, "batch_size": 32}
        | {"rows": 1024, "validation_rows": 200},
        {"imdb": {"max_length": 128}},
        # At TAVAT's usual step of 0.03, the 2-layer BERT learns nothing on some seeds.
        {"tavat": {"adv_step_size": 0.01}},
    ),
    # Proves in minutes that every method and attack works. Its figures mean nothing.
    "trial": Preset(
        {**_SMALL, "examples": 2, "epochs": 2, "max_length": 32, "batch_size": 16}
        | {"rows": 16, "validation_rows": 8, "query_budget": 40}
    ),
}
