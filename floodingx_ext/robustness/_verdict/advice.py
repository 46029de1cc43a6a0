"""The step that follows from a verdict, as a sentence and a command."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext._options import Parsed, options_of
from floodingx_ext._runs import beside, call_text
from floodingx_ext.data import DataSource, ReadOptions
from floodingx_ext.finetune._train import (
    EDIT_SHARE,
    PROBE_SETTINGS,
    SHARED_SETTINGS,
    Settings,
    base_model_of,
    source_of,
)
from floodingx_ext.robustness._attacks.kinds import EXACT
from floodingx_ext.robustness._judging.attacked import NOT_FLOODED, AttackedModel
from floodingx_ext.robustness._judging.comparison import Comparison
from floodingx_ext.robustness._judging.gates import Gates
from floodingx_ext.robustness._options import AUTO, AttackPlan, TrainingPlan, can_search

Advice = tuple[str, str | None]  # there is no command where it would need what only the user knows

_ENOUGH_SEEDS = 3
_TRAIN_ON_EDITS = "Train on edits, which teaches a model to withstand typos"
_SWEEP = "Another level may gain, so sweep the range, and train on edits beside it"
_FOR_ONE_CALL = ["overwrite", *options_of(Gates)]
_TO_TRAIN_ALIKE = [*SHARED_SETTINGS, "clip", "micro_batch_size"]  # memory may hang on the last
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
    tokenizer: Any
    has_swept: bool

    def _call(self, **changes: Any) -> str:
        """The same folder keeps what is done, so only the new part has to run."""
        files = {"file": self.source.file, "validation_file": self.source.validation_file}
        folder = {"output": self.output} if self.given_models else {}  # its name came from theirs
        options = {**self.parsed.without(_FOR_ONE_CALL).given, **folder, **changes}
        if self.tokenizer is not None:
            options["tokenizer"] = self.tokenizer
        return call_text("compare", files, options, self.given_models)

    def _longer(self) -> str:
        epochs = 3 * self.parsed.make(Settings).epochs
        return self._call(epochs=epochs, output=beside(self.output, f"{epochs}-epochs"))

    def _train_anew(self, model: AttackedModel) -> str | None:
        """Return the command that trains as this model was trained, and on edits."""
        if not (stored := model.description) or not (base := base_model_of(stored)):
            return None
        source = source_of(stored)
        if not (source.file or source.dataset) or not all(
            map(Path.exists, source.paths().values())
        ):
            return None
        usual = {**vars(Settings()), **vars(DataSource()), **vars(ReadOptions())}
        own = {name: stored["settings"][name] for name in _TO_TRAIN_ALIKE} | vars(source.options)
        own |= {name: getattr(source, name) for name in options_of(DataSource)} | {"model": base}
        options = {name: value for name, value in own.items() if value != usual[name]}
        files = {name: options.pop(name, None) for name in ("file", "validation_file")}
        options |= self.parsed.without([*_FOR_ONE_CALL, *usual, "label_map"]).given
        options |= {"group_by_length": own["group_by_length"], **_edits_for(model)}
        return call_text("compare", files, options | {"output": beside(self.output, "edits")})

    def next_step(
        self,
        comparisons: Sequence[Comparison],
        models: Mapping[str, Sequence[AttackedModel]],
        examples: int,
    ) -> Advice:
        outcomes = {found.outcome for found in comparisons}
        training, attacking = self.parsed.make(TrainingPlan), self.parsed.make(AttackPlan)
        every = [model for seeds in models.values() for model in seeds]
        if "void" in outcomes:
            return self._after_void(every)
        has_edits = any(m.description and m.description["settings"]["edits"] for m in every)
        if not ("harder" in outcomes or has_edits or self.given_models):
            if self.has_swept or not any(model.reversed_steps for model in every):
                return _TRAIN_ON_EDITS, self._with_edits(every[0])
            return _SWEEP, self._with_edits(every[0], levels=(AUTO,))
        if "harder" not in outcomes and (more := max(c.more_examples or 0 for c in comparisons)):
            return f"{more:,} more examples may settle it", self._call(examples=examples + more)
        is_open = "harder" in outcomes or any(
            c.outcome == "not shown" and max(c.gain_by_seed) > 0 for c in comparisons
        )
        if is_open and not self.given_models and len(seeds := training.seeds) < _ENOUGH_SEEDS:
            seeds += tuple(range(max(seeds) + 1, max(seeds) + 1 + _ENOUGH_SEEDS - len(seeds)))
            return "Add seeds, to judge the method and not one run's luck", self._call(seeds=seeds)
        is_searchable = can_search() and (all(m.searches for m in every) or not self.given_models)
        if "harder" in outcomes and not is_searchable:
            return "Check the gain on more examples", self._call(examples=4 * examples)
        if "harder" in outcomes:
            attacks = (*attacking.attacks, "mlm-swap")
            return "Check the gain with other edits", self._call(
                attacks=tuple(dict.fromkeys(attacks))
            )
        if self.given_models:
            return _TRAIN_ON_EDITS, self._train_anew(every[0])
        return "Each epoch brings new edits, so train for longer", self._longer()

    def _with_edits(self, plain: AttackedModel, **changes: Any) -> str:
        dropped = {"methods", *_OF_METHODS}
        if "levels" in {*changes, *self.parsed.given}:
            dropped -= set(PROBE_SETTINGS)
        advisor = dataclasses.replace(self, parsed=self.parsed.without(dropped))
        return advisor._call(**changes, **_edits_for(plain))

    def _after_void(self, models: Sequence[AttackedModel]) -> Advice:
        flawed = next(model for model in models if model.flaws)
        if self.given_models:
            if any("--label-map" in flaw for flaw in flawed.flaws):
                return "Match the labels to the classes with --label-map, and --overwrite", None
            return f"{flawed.title} cannot be judged as it is", self._train_anew(flawed)
        search = flawed.result.get("search")
        is_unflooded = all(flaw.endswith(NOT_FLOODED) for model in models for flaw in model.flaws)
        if not is_unflooded or (search and search["low"] is None):
            return "The training was too short to judge, so train for longer", self._longer()
        if search:
            step = "Accordance gave no level, so sweep the range, and train on edits beside it"
            return step, self._with_edits(models[0], levels=(AUTO,))
        levels = tuple(float(f"{factor * models[0].lowest_loss:.2g}") for factor in (2, 5))
        step = "The loss never fell below the level, so sweep higher, and train on edits beside it"
        return step, self._with_edits(models[0], levels=levels)
