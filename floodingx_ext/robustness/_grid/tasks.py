"""The work that is planned for a model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from floodingx_ext.data import Splits
from floodingx_ext.finetune._train import Settings, StoredRun
from floodingx_ext.robustness._attacks.folder import read_model
from floodingx_ext.robustness._attacks.kinds import AttackSettings
from floodingx_ext.robustness._attacks.targets import Targets
from floodingx_ext.robustness._grid.folder import MODEL
from floodingx_ext.robustness._grid.recipes import Recipe
from floodingx_ext.robustness._judging.attacked import AttackedModel
from floodingx_ext.robustness._victims.victim import Victim, is_saved


class Training(NamedTuple):
    recipe: Recipe
    settings: Settings
    splits: Splits


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlannedModel:
    """One model, which is either trained by ``training``, or given as ``model`` with a name."""

    folder: Path
    targets: Targets
    attacks: Sequence[AttackSettings]
    subfolder: str = ""  # for the attacks
    training: Training | None = None
    plain: Path | None = None  # the run whose readings give it its level
    model: Any = None
    tokenizer: Any = None
    given_name: str = ""

    @property
    def trained(self) -> Training:
        assert self.training is not None
        return self.training

    @property
    def name(self) -> str:
        return self.training.recipe.subject if self.training else self.given_name

    @property
    def seed(self) -> int:
        return self.training.settings.seed if self.training else 0

    @property
    def source(self) -> Any:
        return self.folder / MODEL if self.training else self.model

    def place_of(self, task: str) -> Path:
        return self.folder / MODEL if task == MODEL else self.folder / self.subfolder / task

    def retrained(self, folder: Path, recipe: Recipe, settings: Settings) -> "PlannedModel":
        """Return another model with the same seed, rows and attacks."""
        settings = dataclasses.replace(settings, seed=self.seed)
        training = Training(recipe, settings, self.trained.splits)
        return dataclasses.replace(self, folder=folder, training=training, plain=None)

    def victim(self, device: torch.device) -> Victim:
        return Victim(self.source, device, self.tokenizer, self.targets)

    def read(self) -> AttackedModel:
        title = f"{self.name}, seed {self.seed}" if self.training else self.name
        run = StoredRun(Path(self.source)) if is_saved(self.source) else None
        names = [settings.attack for settings in self.attacks]
        folder = self.folder / self.subfolder
        model = read_model(title, folder, run if run and run.is_run() else None, names)
        return dataclasses.replace(model, stands_for_its_method=self.training is not None)

    @property
    def task_names(self) -> list[str]:
        names = [attack.attack for attack in self.attacks]
        return [MODEL, *names] if self.training else names
