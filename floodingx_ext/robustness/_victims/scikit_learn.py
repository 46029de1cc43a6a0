"""A fitted scikit-learn classifier. Its answer is that of ``predict``."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from floodingx_ext.data import Examples, shown
from floodingx_ext.robustness._attacks.outcomes import Texts
from floodingx_ext.robustness._victims.callables import (
    LEAST_PROBABILITY,
    CalledScorer,
    as_inputs,
    sample_of,
)

_Container = Callable[[Sequence[Texts]], Any]

_LEAD_OF_THE_ANSWER = 1e-3
_PASS_A_FUNCTION = "Pass a function that builds its input from a list of texts, and calls it."


class ScikitLearnScorer(CalledScorer):
    def __init__(self, name: str, model: Any, examples: Examples):
        if not hasattr(model, "classes_"):
            raise ValueError(
                f"{name} has no classes_: it is not a classifier, or is not fitted yet. For a "
                "model from another library, pass its method predict or predict_proba."
            )
        self._model = copy.deepcopy(model) if _scoring_pairs(model) else model
        for each in _scoring_pairs(self._model):
            each.decision_function_shape = "ovr"  # a score for each class, with the same answers
        self._contain = _accepted_container(name, model, examples)
        inputs = self._contain(sample_of(examples.texts))
        if numpy.size(model.predict(inputs)) != len(inputs):
            raise ValueError(
                f"{name} gives a text several labels. Pass a function that gives it one."
            )
        self._labels = list(model.classes_)
        self.classes = list(map(str, self._labels))
        self.has_scores = self._scores(inputs) is not None

    def _logits(self, rows: Sequence[Texts]) -> Tensor:
        inputs = self._contain(rows)
        answers = [self._labels.index(label) for label in numpy.ravel(self._model.predict(inputs))]
        scores = self._scores(inputs)
        if scores is None:
            return torch.nn.functional.one_hot(torch.tensor(answers), len(self.classes)).double()
        for row, answer in zip(scores, answers, strict=True):
            if row.argmax() != answer:  # a tuned threshold, say
                row[answer] = row.max() + _LEAD_OF_THE_ANSWER
        return torch.from_numpy(scores)

    def _scores(self, inputs: Any) -> Any:
        if hasattr(self._model, "predict_proba"):
            probabilities = numpy.asarray(self._model.predict_proba(inputs), dtype=float)
            return numpy.log(numpy.maximum(probabilities, LEAST_PROBABILITY))
        if not hasattr(self._model, "decision_function"):
            return None
        margins = numpy.array(self._model.decision_function(inputs), dtype=float)
        if margins.ndim == 1:
            return numpy.stack([-margins, margins], 1) / 2
        return margins if margins.shape[1] == len(self.classes) else None


def _scoring_pairs(model: Any) -> list[Any]:
    """Return the classifiers that answer for a search or a pipeline, and score pairs of classes."""
    if getattr(model, "decision_function_shape", "") == "ovo":
        return [model]
    names = ("_final_estimator", "best_estimator_", "final_estimator_", "estimator_")
    inner = (getattr(model, name) for name in names if hasattr(model, name))
    return [each for own in inner for each in _scoring_pairs(own)]


def _accepted_container(name: str, model: Any, examples: Examples) -> _Container:
    rows, errors = sample_of(examples.texts), []
    for contain in _containers(name, model, examples):
        try:
            answers = model.predict(contain(rows))
        except Exception as error:  # a pipeline's steps may be anybody's code
            errors.append(error)
        else:
            if len(answers) == len(rows):
                return contain
            errors.append(ValueError(f"it gives {len(answers)} answers for {len(rows)} texts"))
    raise ValueError(f"{name} fails on the texts: {errors[0]}. {_PASS_A_FUNCTION}") from errors[0]


def _containers(name: str, model: Any, examples: Examples) -> list[_Container]:
    """Return the forms of input that agree with what the model remembers of its fitting."""
    import pandas

    width = len(examples.texts[0])
    own_columns = examples.text_columns if len(examples.text_columns) == width else None

    def frame(columns: Sequence[str] | None) -> _Container:
        return lambda rows: pandas.DataFrame(list(rows), columns=columns)

    def series(rows: Sequence[Texts]) -> Any:
        return pandas.Series(as_inputs(rows))

    def table(rows: Sequence[Texts]) -> Any:
        return numpy.array(rows, dtype=object)

    if fitted := list(getattr(model, "feature_names_in_", ())):
        if len(fitted) == width == 1:
            return [frame(fitted)]
        if own_columns and set(own_columns) <= set(fitted):
            in_order = [column for column in fitted if column in own_columns]
            return [lambda rows: frame(own_columns)(rows)[in_order]]
        raise ValueError(
            f"{name} was fitted on the columns {', '.join(map(shown, fitted[:20]))}, but the texts "
            f"are in {' and '.join(map(shown, examples.text_columns))}. {_PASS_A_FUNCTION}"
        )
    if getattr(model, "n_features_in_", None) == width == 1:
        return [table, frame(None)]
    return [as_inputs, series, frame(own_columns), table, lambda rows: series(rows).to_numpy()]
