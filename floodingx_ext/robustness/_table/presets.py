"""The grids that ``table`` knows by name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext.robustness._attacks import SUBSTITUTES

PAPER_DATASETS = ("imdb", "ag_news", "sst2", "qnli", "mrpc")
PAPER_METHODS = ("plain", "pgd", "freelb", "tavat", "infobert", "flooding-x")
TWO_RUNS = "flooding-x-two-runs"  # find-level, and then flooding at its level from the start


@dataclasses.dataclass(frozen=True)
class Preset:
    attacks: Sequence[str]
    examples: int
    training: Mapping[str, Any]  # over each method's defaults
    by_dataset: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    rows: int | None = None
    validation_rows: int | None = None
    query_budget: int | None = None


_SMALL = {"model": "google/bert_uncased_L-2_H-128_A-2", "learning_rate": 3e-4, "batch_size": 32}
_SMALL |= {"warmup": "10%"}

PRESETS = {
    # As Flooding-X's shell scripts have it.
    "paper": Preset(
        attacks=tuple(SUBSTITUTES),
        examples=1000,
        training={"epochs": 10},
        by_dataset={name: {"batch_size": 16} for name in PAPER_DATASETS if name != "sst2"},
    ),
    "small": Preset(
        attacks=tuple(SUBSTITUTES.values()),
        examples=100,
        training={**_SMALL, "epochs": 10, "max_length": 64},
        by_dataset={"imdb": {"max_length": 128}},
        rows=1024,
        validation_rows=200,
    ),
    # Proves in minutes that every cell works. Its figures mean nothing.
    "trial": Preset(
        attacks=tuple(SUBSTITUTES.values()),
        examples=2,
        training={**_SMALL, "epochs": 2, "max_length": 32, "batch_size": 16},
        rows=16,
        validation_rows=8,
        query_budget=40,
    ),
}
