"""From the options of ``compare`` and ``table`` to the models that they train on one data set."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext._options import Parsed
from floodingx_ext.data import DATASETS, DataSource, Splits, evaluation_rows
from floodingx_ext.finetune._train import (
    SEARCH,
    Settings,
    editor_for,
    settings_for,
    split_rules,
    stored_rule,
)
from floodingx_ext.robustness._attacks.kinds import AttackSettings
from floodingx_ext.robustness._attacks.targets import Targets, known_training_texts, make_targets
from floodingx_ext.robustness._grid.folder import MODEL
from floodingx_ext.robustness._grid.recipes import PLAIN, Recipe
from floodingx_ext.robustness._grid.tasks import PlannedModel, Training
from floodingx_ext.robustness._options import AUTO, AttackPlan, TrainingPlan, attack_settings


@dataclasses.dataclass(frozen=True)
class DataPlan:
    source: DataSource
    parsed: Parsed
    output: Path
    overwrite: bool = False
    by_method: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # defaults

    @property
    def attacks(self) -> Sequence[AttackSettings]:
        return attack_settings(self.parsed.make(AttackPlan).attacks, self.parsed)

    @property
    def data_folder(self) -> Path:
        # A file keeps its suffix, so that it never passes for one of the paper's data sets.
        file = self.source.file
        own_name = file.name if isinstance(file, Path) else self.source.name
        return self.output / (self.source.dataset or own_name)

    def folder(self, recipe: Recipe, seed: int) -> Path:
        return self.data_folder / f"{recipe.name}-seed{seed}"

    def runs(self) -> dict[tuple[Recipe, int], Settings]:
        """Return the settings of each recipe and seed. Plain training also runs without edits."""
        training, by_recipe = self.parsed.make(TrainingPlan), {}
        for method in training.methods:
            settings = self.settings(method)
            if method == "plain":
                by_recipe[PLAIN] = settings.without_edits()
            by_recipe[Recipe(method, settings.adds_edits)] = settings
        by_recipe |= self.flooded_at(training.given_levels)
        return {
            (recipe, seed): dataclasses.replace(
                settings, seed=seed, **self._kept_rule(recipe, seed)
            )
            for recipe, settings in by_recipe.items()
            for seed in training.seeds
        }

    def _kept_rule(self, recipe: Recipe, seed: int) -> dict[str, Any]:
        is_kept = not (self.overwrite or "rule" in self.parsed.given)
        return stored_rule(self.folder(recipe, seed) / MODEL) if is_kept else {}

    def settings(self, method: str) -> Settings:
        training = self.parsed.make(TrainingPlan)
        among = [*training.methods, SEARCH] if training.levels else training.methods
        defaults = self.by_method.get(method, {})
        return settings_for(method, self.parsed.with_defaults(defaults), among)

    def flooded_at(self, levels: Iterable[float]) -> dict[Recipe, Settings]:
        """A swept level differs from plain training in nothing else, so it takes no edits."""
        plain = self.settings("plain").without_edits()
        return {
            Recipe("flooding", swept_level=level): dataclasses.replace(
                plain, method="flooding", level=level
            )
            for level in sorted(levels)
        }

    def models(self) -> list[PlannedModel]:
        """Read the data, so that any fault in it shows before the first model trains."""
        runs = self.runs()
        splits, targets = self._rows(runs)
        editor_for(max(runs.values(), key=lambda run: bool(run.edits)), splits.train)
        return [
            PlannedModel(
                folder=self.folder(recipe, seed),
                targets=targets,
                attacks=self.attacks,
                training=Training(recipe, settings, splits),
            )
            for (recipe, seed), settings in runs.items()
        ]

    def _rows(self, runs: Mapping[tuple[Recipe, int], Settings]) -> tuple[Splits, Targets]:
        source, model = self.source, next(iter(runs.values())).model
        is_new = self.overwrite or AUTO in self.parsed.make(TrainingPlan).levels
        rules = split_rules(model, [self.folder(*run) / MODEL for run in runs], is_new)
        if source.dataset and not source.file and not source.validation_file:
            examples = evaluation_rows(source)
            is_validation = DATASETS[source.dataset].has_validation or source.validates_on_test
            validation = examples if is_validation else None  # or the file would be read twice
            splits = rules.load(dataclasses.replace(source, validation_file=validation))
            examples = splits.fit_to_judge(examples)
        else:  # all validation rows may be attacked, however few of them training looks at
            splits = rules.load(dataclasses.replace(source, validation_rows=None))
            examples, splits = splits.validation, splits.validated_on(source.validation_rows)
        column = self.parsed.make(AttackPlan).column if len(examples.texts[0]) == 2 else None
        targets = make_targets(examples, source.dataset, column)
        trained_on = known_training_texts([model]) | splits.own_keys
        return splits, dataclasses.replace(targets, trained_on=trained_on).for_attacks(self.attacks)
