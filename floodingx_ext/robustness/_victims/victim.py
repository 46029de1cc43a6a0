"""The classifier under attack, and how the data's labels map onto its outputs."""

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from floodingx_ext.data import Examples, label_key, shown
from floodingx_ext.finetune._train import StoredRun
from floodingx_ext.robustness._attacks.outcomes import Texts
from floodingx_ext.robustness._attacks.targets import Targets
from floodingx_ext.robustness._victims.callables import (
    NEAR_TIE,
    CalledScorer,
    FunctionScorer,
    outputs_of,
    pipeline_function,
    sample_of,
)
from floodingx_ext.robustness._victims.hugging_face import HuggingFaceScorer, copy_of
from floodingx_ext.robustness._victims.label_function import LabelScorer, is_label
from floodingx_ext.robustness._victims.saved_models import load_saved
from floodingx_ext.robustness._victims.scikit_learn import ScikitLearnScorer

_REMEMBERED_BATCHES = 2**17


def is_saved(model: Any) -> bool:
    return isinstance(model, (str, os.PathLike))


def _is_pipeline(model: Any) -> bool:
    pipelines = sys.modules.get("transformers.pipelines")  # it takes seconds to import
    return pipelines is not None and isinstance(model, pipelines.Pipeline)


def check_model_source(model: Any, tokenizer: Any) -> None:
    """Refuse what can be refused without loading anything."""
    if is_saved(model):
        if Path(model).is_file():
            raise ValueError(
                f"{model} is a file, but a saved model is a Hugging Face folder. Load any other "
                "model in Python, and pass it to attack or compare."
            )
        if (run := StoredRun(Path(model))).is_run() and not run.is_finished():
            raise ValueError(
                f"{run.path} holds a training run that has not finished, and so no model yet. "
                "The command that started the run resumes it."
            )
    elif isinstance(model, torch.nn.Module) and hasattr(model, "config"):
        if tokenizer is None:
            raise ValueError("A model in memory needs its tokenizer. Pass tokenizer.")
    elif getattr(model, "refit", None) is False and not hasattr(model, "predict"):
        raise ValueError(
            f"The {type(model).__name__} has refit=False, so it holds no model. Set refit=True."
        )
    elif (
        isinstance(model, torch.nn.Module)
        or not (callable(model) or hasattr(model, "predict"))
        or (_is_pipeline(model) and "TextClassificationPipeline" not in str(type(model).__mro__))
    ):
        raise TypeError(
            f"The model is a {type(model).__name__}, but must be a Hugging Face classifier, the "
            "name or folder of one, a text-classification pipeline or a scikit-learn classifier. "
            "For any other, pass a function from a list of texts to their scores or labels."
        )


def _scorer(
    name: str, source: Any, tokenizer: Any, device: torch.device, targets: Targets | None
) -> HuggingFaceScorer | CalledScorer:
    if is_saved(source):
        return HuggingFaceScorer(name, *load_saved(name), device, is_saved=True)
    if _is_pipeline(source):
        is_stock = type(source).__module__.startswith("transformers.")
        if not is_stock or getattr(source, "_preprocess_params", True):
            return _called_scorer(name, pipeline_function(source), targets)
        source, tokenizer = source.model, source.tokenizer
    if isinstance(source, torch.nn.Module):
        return HuggingFaceScorer(name, *copy_of(source, tokenizer), device, is_saved=False)
    return _called_scorer(name, source, targets)


def _called_scorer(name: str, source: Any, targets: Targets | None) -> CalledScorer:
    assert targets is not None
    if not callable(source):
        return ScikitLearnScorer(name, source, targets.examples)
    outputs = outputs_of(name, source, sample_of(targets.examples.texts))
    if all(map(is_label, outputs)):
        return LabelScorer(name, source, targets.examples, targets.label_map)
    return FunctionScorer(name, source, outputs)


def _edits_trained_on(source: Any) -> str | None:
    if is_saved(source) and (run := StoredRun(Path(source))).is_run():
        settings = run.description()["settings"]
        return settings["edit_kind"] if settings["edits"] else None
    return None


class Victim:
    """What TextAttack calls. It sees the attacked text alone, so the other one cannot change."""

    model = None  # TextAttack looks at its class, only to warn of a model for another task

    def __init__(
        self,
        source: Any,
        device: torch.device,
        tokenizer: Any = None,
        targets: Targets | None = None,
    ):
        """Only a Hugging Face model does without ``targets``: others are tried on their rows."""
        check_model_source(source, tokenizer)
        own_name = getattr(source, "__name__", type(source).__name__).strip("<>")
        self.name = os.fspath(source) if is_saved(source) else own_name
        self.scorer = _scorer(self.name, source, tokenizer, device, targets)
        self.classes, self.has_scores = self.scorer.classes, self.scorer.has_scores
        self.edit_kind = _edits_trained_on(source)
        self.warnings_given: set[str] = set()
        self._row: Texts = ("",)
        self._column: int | None = 0
        self._known: dict[bytes, Tensor] = {}

    def set_row(self, row: Texts, column: int | None) -> None:
        """From now on, each text takes the place of ``row[column]``, or each pair that of all."""
        self._row, self._column = row, column

    def __call__(self, texts: list[Any]) -> Tensor:
        if self._column is None:
            return self.remembered(texts)
        before, after = self._row[: self._column], self._row[self._column + 1 :]
        return self.remembered([(*before, text, *after) for text in texts])

    def remembered(self, rows: Sequence[Texts]) -> Tensor:
        # An attack by margin mostly repeats its twin's queries. Whole batches are remembered,
        # because a row's last digits depend on its padding.
        key = hashlib.sha256(ascii(rows).encode()).digest()
        if key not in self._known:
            if len(self._known) >= _REMEMBERED_BATCHES:
                self._known.clear()
            self._known[key] = self.logits(rows)
        return self._known[key].clone()

    def logits(self, rows: Sequence[Texts]) -> Tensor:
        logits = self.scorer(rows) if rows else torch.empty(0, len(self.classes))
        if not logits.isfinite().all():
            raise ValueError(f"{self.name} gives scores that are not finite.")
        return logits

    def wrong_answer(self, texts: Texts, label: int) -> int | None:
        """Check a row that seemed to fool the model in a batch, by asking for it alone.

        None means that it was a near tie, which the model gets right.
        """
        (logits,) = self.logits([texts])
        if (answer := int(logits.argmax())) != label:
            return answer
        best, second = logits.topk(2).values
        if best - second > NEAR_TIE * max(1, float(logits.abs().max())):
            raise ValueError(
                f"{self.name} answers {shown(' '.join(texts))} wrongly in a batch, but rightly "
                "alone. An attack needs answers that depend on the text only: turn off dropout and "
                "sampling, and check the padding."
            )
        return None

    def seen_part(self, texts: Texts) -> Texts:
        return tuple(text[:end] for text, end in zip(texts, self.scorer.reach(texts), strict=True))


def output_indices(
    examples: Examples, victim: Victim, label_map: Mapping[str, str], usual_order: Sequence[str]
) -> dict[str, int]:
    """Match labels to outputs by ``label_map``, by name, or else by number."""
    by_name = {label_key(label): index for index, label in enumerate(victim.classes)}
    by_number = {str(index): index for index in range(len(victim.classes))}
    mapped = {label_key(label): label_key(output) for label, output in label_map.items()}
    keys = {label: examples.spellings(label) for label in examples.counts()}
    if unknown := mapped.keys() - {key for own in keys.values() for key in own}:
        raise ValueError(f"--label-map names {shown(min(unknown))}, which {examples.source} lacks.")
    # Numbers are positions only for a model whose own names are not numbers, such as 1 to 4.
    known = by_name if any(name.isdecimal() for name in by_name) else by_name | by_number
    if victim.classes == [f"LABEL_{index}" for index in range(len(usual_order))]:
        known |= {label_key(label): index for index, label in enumerate(usual_order)}
    targets = {
        label: next((mapped[key] for key in own if key in mapped), None)
        or next((key for key in own if key in known), own[0])
        for label, own in keys.items()
    }
    for row, label in enumerate(examples.labels):
        if targets[label] not in known:
            raise ValueError(
                f"{examples.where(row)} has the label {shown(label)}, but the classes of "
                f"{victim.name} are {', '.join(map(shown, victim.classes[:20]))}. "
                "Match them with --label-map LABEL=CLASS."
            )
    return {label: known[target] for label, target in targets.items()}
