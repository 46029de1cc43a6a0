"""The study's runs and their sizes."""

import dataclasses
from pathlib import Path
from typing import Any

from floodingx_ext._options import Parsed
from floodingx_ext.data._splits import DataSource, Splits, load_splits
from floodingx_ext.finetune._train import Settings, settings_for

RESULTS = Path(__file__).parents[1] / "results" / "overfitting"
MODELS = {
    "BERT-tiny": "google/bert_uncased_L-2_H-128_A-2",
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
}
SEEDS = (0, 1, 2)
LEVELS = (0.02, 0.05, 0.1, 0.2, 0.4)
VALIDATION_ROWS = 200
PERTURBATION = 0.1  # the length of the step on the word embeddings that tests the grid's models


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    dataset: str
    rows: int
    epochs: int
    batch_size: int
    learning_rate: float
    max_length: int
    probe_every: int
    seeds: tuple[int, ...] = SEEDS
    is_for_tuning: bool = False  # fixed before any run; the other cases only judge

    @property
    def name(self) -> str:
        return f"{self.model}-{self.dataset}-{self.rows}".lower()

    def settings(self, method: str, seed: int, **options: Any) -> Settings:
        shared = ("epochs", "batch_size", "learning_rate", "max_length")
        options |= {name: getattr(self, name) for name in shared}
        return settings_for(method, Parsed(options, {"model": MODELS[self.model], "seed": seed}))

    def splits(self, data: Path | None, seed: int, validation_rows: int | None) -> Splits:
        source = DataSource(
            self.dataset, data, rows=self.rows, validation_rows=validation_rows, split_seed=seed
        )
        if self.dataset == "qnli" and data is not None:  # its development file, split in two
            source = dataclasses.replace(source, data_dir=None, file=data / "qnli" / "dev.tsv")
        return load_splits(dataclasses.replace(source, split_version=1))  # as the recorded runs


GRID_CASE = Case("MiniLM-L6", "sst2", 256, 8, 16, 1e-4, 48, 8, is_for_tuning=True)
CASES = (
    GRID_CASE,
    Case("BERT-tiny", "sst2", 1024, 10, 32, 3e-4, 48, 8, is_for_tuning=True),
    Case("MiniLM-L6", "ag_news", 256, 8, 16, 1e-4, 32, 8, is_for_tuning=True),
    Case("BERT-tiny", "ag_news", 1024, 10, 32, 3e-4, 32, 8, is_for_tuning=True),
    Case("BERT-base", "sst2", 256, 5, 16, 5e-5, 32, 8, seeds=(0,)),
    Case("MiniLM-L6", "mrpc", 256, 8, 16, 1e-4, 64, 8),
    Case("BERT-tiny", "mrpc", 1024, 10, 32, 3e-4, 64, 8),
    Case("BERT-tiny", "qnli", 1024, 10, 32, 3e-4, 64, 8, seeds=(0,)),
    Case("BERT-tiny", "imdb", 1024, 10, 32, 3e-4, 128, 8, seeds=(0,)),
    Case("BERT-tiny", "sst2", 8192, 8, 32, 3e-4, 48, 64, seeds=(0,)),
)
