"""Scores from a function or a transformers pipeline, and what all such scorers share."""

import abc
import contextlib
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from floodingx_ext.robustness._attacks.outcomes import Texts

Function = Callable[[list[Any]], Any]

LEAST_PROBABILITY = 1e-30
NEAR_TIE = 1e-2  # of the largest logit; half precision on a GPU rounds nearly this much
_ROWS_PER_CALL = 256
_ROWS_TO_TRY = 32


class CalledScorer(abc.ABC):
    """A model that can only be called: it shows no weights, no tokenizer and no length limit."""

    classes: list[str]
    has_scores = True
    max_length: int | None = None
    fingerprint: str | None = None

    def reach(self, texts: Texts) -> list[int]:
        return list(map(len, texts))

    def __call__(self, rows: Sequence[Texts]) -> Tensor:
        return torch.cat([self._logits(part) for part in in_calls(rows)])

    @abc.abstractmethod
    def _logits(self, rows: Sequence[Texts]) -> Tensor: ...


def in_calls(rows: Sequence[Texts]) -> list[Sequence[Texts]]:
    return [rows[start : start + _ROWS_PER_CALL] for start in range(0, len(rows), _ROWS_PER_CALL)]


def sample_of(rows: Sequence[Texts], count: int = _ROWS_TO_TRY) -> list[Texts]:
    return random.Random(0).sample(rows, min(count, len(rows)))


def as_inputs(rows: Sequence[Texts]) -> list[Any]:
    return [row[0] if len(row) == 1 else tuple(row) for row in rows]


def outputs_of(name: str, function: Function, rows: Sequence[Texts]) -> list[Any]:
    """Call ``function``, and return a plain Python value for each row."""
    result = function(as_inputs(rows))
    outputs = result.to_dict("records") if hasattr(result, "columns") else plain(result)
    if isinstance(outputs, Iterable) and not isinstance(outputs, (str, bytes, Mapping)):
        outputs = list(map(plain, outputs))
        if len(outputs) == len(rows):
            return outputs
    raise unreadable(name, f"For {len(rows)} texts, it returned {str(result)[:100]}")


def plain(value: Any) -> Any:
    """Turn the arrays and scalars of numpy, pandas and torch into Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def unreadable(name: str, finding: str) -> ValueError:
    return ValueError(
        f"{name} must take a list of texts, and return a label for each text, or else one score "
        f"for each of two or more classes, as a row or a dict. {finding}"
    )


class FunctionScorer(CalledScorer):
    """``function`` returns a row of scores for each text. ``outputs`` are those of a sample."""

    def __init__(self, name: str, function: Function, outputs: list[Any]):
        self._name, self._function = name, function
        first = _by_class(outputs[0])
        self.classes = list(first) if _is_row(outputs[0]) else sorted(first)
        # This is settled once, or a text's scores would depend on the rest of its batch.
        self._gives_probabilities = _are_probabilities(self._scores(outputs))

    def _logits(self, rows: Sequence[Texts]) -> Tensor:
        scores = self._scores(outputs_of(self._name, self._function, rows))
        if not self._gives_probabilities:
            return scores
        # The second term keeps the order of negative scores, which the sample may not have shown.
        return scores.clamp(min=LEAST_PROBABILITY).log() + scores.clamp(max=0)

    def _scores(self, outputs: list[Any]) -> Tensor:
        rows = []
        for output in outputs:
            scores = _by_class(output)
            if len(scores) < 2 or scores.keys() != set(self.classes):
                finding = f"It returned {str(output)[:100]} for one text"
                if len(self.classes) > 1:
                    finding += f", and scores for {', '.join(self.classes[:20])} for another"
                raise unreadable(self._name, f"{finding}.")
            rows.append([scores[name] for name in self.classes])
        return torch.from_numpy(numpy.array(rows))


def _is_row(output: Any) -> bool:
    return isinstance(output, (list, tuple)) and not any(isinstance(x, Mapping) for x in output)


def _by_class(output: Any) -> dict[str, float]:
    """Return one text's scores by the name of their class, or none if it holds no scores."""
    with contextlib.suppress(TypeError, ValueError, LookupError):
        if _is_row(output):
            output = dict(enumerate(output))
        elif not isinstance(output, Mapping):  # as a transformers pipeline gives them
            output = {each["label"]: each["score"] for each in output}
        return {str(name): float(score) for name, score in output.items()}
    return {}


def _are_probabilities(scores: Tensor) -> bool:
    """Their sums may miss 1 by as much as their precision explains."""
    slack = NEAR_TIE
    for decimals in (3, 2, 1):
        if torch.allclose(scores, scores.round(decimals=decimals), rtol=0, atol=1e-6):
            slack = max(slack, scores.shape[1] * 10**-decimals)
    are_in_range = ((scores >= 0) & (scores <= 1 + NEAR_TIE)).all()
    return bool(are_in_range and (scores.sum(1) - 1).abs().median() <= slack)


def pipeline_function(pipeline: Any) -> Function:
    """The slow way, through the pipeline itself, for one that may do more than call its model."""

    def scores(texts: list[Any]) -> Any:
        inputs = [t if isinstance(t, str) else {"text": t[0], "text_pair": t[1]} for t in texts]
        return pipeline(inputs, top_k=None, function_to_apply="none", truncation=True)

    return scores
