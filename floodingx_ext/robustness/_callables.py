"""Scores from a function, a scikit-learn classifier or a transformers pipeline."""

import contextlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from floodingx_ext.robustness._outcomes import Texts

_ROWS_PER_CALL = 256
_LEAST_PROBABILITY = 1e-30


class FunctionScorer:
    """``function`` takes a list of texts, or of pairs, and returns a row of scores for each."""

    max_length: int | None = None

    def __init__(self, name: str, function: Callable[[list[Any]], Any], first: Texts):
        self._name, self._function = name, function
        self.fingerprint: str | None = None  # nothing shows whether a function has changed
        self.classes: list[str] = []
        self([first])

    def reach(self, texts: Texts) -> list[int]:
        return list(map(len, texts))

    def __call__(self, rows: Sequence[Texts]) -> Tensor:
        inputs = [row[0] if len(row) == 1 else tuple(row) for row in rows]
        starts = range(0, len(inputs), _ROWS_PER_CALL)
        return torch.cat([self._logits(inputs[start : start + _ROWS_PER_CALL]) for start in starts])

    def _logits(self, inputs: list[Any]) -> Tensor:
        result, scores = self._function(inputs), torch.empty(0)
        if hasattr(result, "columns"):
            result = result.to_dict("records")
        with contextlib.suppress(TypeError, ValueError, LookupError):
            names, rows = (
                None,
                result.detach().cpu().double() if isinstance(result, Tensor) else result,
            )
            if isinstance(rows[0], Mapping):
                named = [{str(name): score for name, score in row.items()} for row in rows]
                names = self.classes or sorted(named[0])
                rows = [[row[name] for name in names] for row in named]
            scores = torch.tensor(numpy.asarray(rows, dtype=float))
            self.classes = self.classes or names or list(map(str, range(scores.shape[-1])))
        if scores.shape != (len(inputs), len(self.classes)) or len(self.classes) < 2:
            raise ValueError(
                f"{self._name} must return, for each of {len(inputs)} texts, one score for each of "
                f"two or more classes, as a row or a dict. It returned {str(result)[:100]}"
            )
        are_probabilities = (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all()
        return scores.clamp(min=_LEAST_PROBABILITY).log() if are_probabilities else scores


def scikit_learn_scorer(name: str, model: Any, first: Texts) -> FunctionScorer:
    import joblib

    if not hasattr(model, "classes_"):
        raise ValueError(f"{name} has no classes_: it is not a classifier, or is not fitted yet.")
    classes = list(model.classes_)

    def scores(texts: list[Any]) -> Any:
        answers = [classes.index(answer) for answer in model.predict(texts)]
        found = numpy.zeros((len(texts), len(classes)))
        if hasattr(model, "predict_proba"):
            found = numpy.log(numpy.maximum(model.predict_proba(texts), _LEAST_PROBABILITY))
        elif hasattr(model, "decision_function"):
            margins = model.decision_function(texts)
            found = numpy.stack([-margins, margins], 1) / 2 if margins.ndim == 1 else margins
        for row, answer in zip(found, answers, strict=True):
            if row.argmax() != answer:  # a tuned threshold, say: the answer is that of predict
                row[answer] = row.max() + 1e-3
        return found - found.max(1, keepdims=True) - 1  # so that they never pass for probabilities

    scorer = FunctionScorer(name, scores, first)
    scorer.classes = list(map(str, classes))
    with contextlib.suppress(pickle.PicklingError):  # it holds a lambda, say
        scorer.fingerprint = joblib.hash(model)
    return scorer


def pipeline_scorer(name: str, pipeline: Any, first: Texts) -> FunctionScorer:
    """The slow way, through the pipeline itself, for one that may do more than call its model."""

    def scores(texts: list[Any]) -> Any:
        inputs = [t if isinstance(t, str) else {"text": t[0], "text_pair": t[1]} for t in texts]
        found = pipeline(inputs, top_k=None, function_to_apply="none", truncation=True)
        return [{each["label"]: each["score"] for each in row} for row in found]

    return FunctionScorer(name, scores, first)
