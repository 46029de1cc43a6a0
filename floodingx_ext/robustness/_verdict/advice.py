"""The step that follows from a verdict, as a sentence and a command."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext._options import Parsed, options_of
from floodingx_ext._runs import call_text
from floodingx_ext.data import DataSource
from floodingx_ext.finetune._train import (
    EDIT_SHARE,
    PROBE_SETTINGS,
    Settings,
    base_model_of,
    source_of,
)
from floodingx_ext.robustness._attacks.kinds import EXACT
from floodingx_ext.robustness._judging.attacked import AttackedModel
from floodingx_ext.robustness._judging.comparison import Comparison
from floodingx_ext.robustness._judging.gates import Gates
from floodingx_ext.robustness._options import AUTO, AttackPlan, TrainingPlan

_ENOUGH_SEEDS = 3
_TRAIN_ON_EDITS = "Train on edits, which teaches a model to withstand typos"
_SWEEP = "Another level may gain, so sweep the range of accordance, and train on edits beside it"
_FOR_ONE_CALL = ["overwrite", *options_of(Gates)]
_OF_METHODS = [name for name, declared in options_of(Settings).items() if declared.methods]


def _edits_for(model: AttackedModel) -> dict[str, Any]:
    """Where typos alone were tried, WordNet may be missing or the texts not in English."""
    is_typos_only = model.attacks.keys() & EXACT.keys() == {"one-typo"}
    return {"edits": EDIT_SHARE} | ({"edit_kind": "typos"} if is_typos_only else {})


@dataclasses.dataclass(frozen=True)
class Advisor:
    parsed: Parsed
    source: DataSource
    output: Path
    given_models: Sequence[Any]  # empty where compare trained them
    has_swept: bool

    def _call(self, **changes: Any) -> str:
        """The same folder keeps what is done, so only the new part has to run."""
        files = {"file": self.source.file, "validation_file": self.source.validation_file}
        folder = {"output": self.output} if self.given_models else {}  # its name came from theirs
        options = {**self.parsed.without(_FOR_ONE_CALL).given, **folder, **changes}
        return call_text("compare", files, options, self.given_models)

    def _longer(self) -> str:
        epochs = 3 * self.parsed.make(Settings).epochs
        beside = self.output.resolve() if self.output.name in ("", "..") else self.output
        return self._call(epochs=epochs, output=beside.with_name(f"{beside.name}-{epochs}-epochs"))

    def _train_anew(self, model: AttackedModel) -> str:
        source = source_of(model.description) if model.description else DataSource()
        file = source.file or (None if source.dataset else "TRAINING_FILE")
        options: dict[str, Any] = {"dataset": source.dataset, "data_dir": source.data_dir}
        options = {name: value for name, value in options.items() if value}
        if model.description:
            options["model"] = base_model_of(model.description) or "BASE_MODEL"
        return call_text("compare", {"file": file}, options | _edits_for(model))

    def next_step(
        self,
        comparisons: Sequence[Comparison],
        models: Mapping[str, Sequence[AttackedModel]],
        examples: int,
    ) -> tuple[str, str]:
        outcomes = {found.outcome for found in comparisons}
        training, attacking = self.parsed.make(TrainingPlan), self.parsed.make(AttackPlan)
        every = [model for seeds in models.values() for model in seeds]
        if "void" in outcomes:
            return self._after_void(every)
        has_edits = any(m.description and m.description["settings"]["edits"] for m in every)
        if not ("harder" in outcomes or has_edits or self.given_models):
            return self._after_no_gain(every)
        if "harder" not in outcomes and (more := max(c.more_examples or 0 for c in comparisons)):
            return f"{more:,} more examples may settle it", self._call(examples=examples + more)
        is_open = "harder" in outcomes or any(
            c.outcome == "not shown" and max(c.gain_by_seed) > 0 for c in comparisons
        )
        if is_open and not self.given_models and len(seeds := training.seeds) < _ENOUGH_SEEDS:
            seeds += tuple(range(max(seeds) + 1, max(seeds) + 1 + _ENOUGH_SEEDS - len(seeds)))
            return "Add seeds, to judge the method and not one run's luck", self._call(seeds=seeds)
        can_search = all(m.searches for m in every) or not self.given_models
        if "harder" in outcomes and not can_search:
            return "Check the gain on more examples", self._call(examples=4 * examples)
        if "harder" in outcomes:
            attacks = (*attacking.attacks, "mlm-swap")
            return "Check the gain with other edits", self._call(
                attacks=tuple(dict.fromkeys(attacks))
            )
        if self.given_models:
            return _TRAIN_ON_EDITS, self._train_anew(every[0])
        return "Each epoch brings new edits, so train for longer", self._longer()

    def _after_no_gain(self, models: Sequence[AttackedModel]) -> tuple[str, str]:
        step, changes, dropped = _TRAIN_ON_EDITS, _edits_for(models[0]), {"methods", *_OF_METHODS}
        if not self.has_swept and any(model.reversed_steps for model in models):
            step, changes = _SWEEP, {"levels": (AUTO,), **changes}
        if "levels" in {*changes, *self.parsed.given}:
            dropped -= set(PROBE_SETTINGS)
        return step, dataclasses.replace(self, parsed=self.parsed.without(dropped))._call(**changes)

    def _after_void(self, models: Sequence[AttackedModel]) -> tuple[str, str]:
        if not self.given_models:
            return "The training was too short to judge, so train for longer", self._longer()
        flawed = next(model for model in models if model.flaws)
        if any("--label-map" in flaw for flaw in flawed.flaws):
            command = self._call(label_map=(("LABEL", "CLASS"),), overwrite=True)
            return "Match each label of the data to a class of the model", command
        return f"{flawed.title} cannot be judged as it is, so train anew", self._train_anew(flawed)
