"""A function that returns labels: a rule, a service, a prompted language model."""

import enum
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext.data import Examples, label_key, shown
from floodingx_ext.robustness._attacks.outcomes import Texts
from floodingx_ext.robustness._victims.callables import (
    CalledScorer,
    Function,
    in_calls,
    outputs_of,
    plain,
    sample_of,
    unreadable,
)

NO_CLASS = "(no class of the data)"

_ROWS_PER_CLASS, _ROWS_PER_UNANSWERED_CLASS = 20, 1000
_FEWEST_ROWS_FOR_A_MAJORITY = 10
_MISSING_VALUES = ("None", "nan", "<NA>")
_EQUAL_IN_PYTHON = {"1": "true", "0": "false", "true": "1", "false": "0"}


def is_label(output: Any) -> bool:
    return not isinstance(_unwrapped(output), (list, tuple, Mapping))


def _unwrapped(output: Any) -> Any:
    if isinstance(output, (list, tuple)) and len(output) == 1:
        return _unwrapped(output[0])
    if isinstance(output, Mapping) and "label" in output:
        return _unwrapped(output["label"])
    return output.value if isinstance(output, enum.Enum) else plain(output)


class LabelScorer(CalledScorer):
    """Its classes are the data's, as ``label_map`` renames them, and one for all other answers."""

    has_scores = False

    def __init__(
        self, name: str, function: Function, examples: Examples, label_map: Mapping[str, str]
    ):
        self._name, self._function = name, function
        class_of = _classes_by_label(examples, label_map)
        self.classes = [*dict.fromkeys(class_of.values()), NO_CLASS]
        self._indices = {label_key(name): index for index, name in enumerate(self.classes[:-1])}
        for label, own in class_of.items():
            if own == label:  # the data may store a number for it
                self._indices.setdefault(examples.spellings(label)[-1], self.classes.index(own))
        for key, equal in _EQUAL_IN_PYTHON.items():
            if key in self._indices:
                self._indices.setdefault(equal, self._indices[key])
        self._has_told_of_other_answers = False
        self._check_spellings(examples, class_of)

    def _logits(self, rows: Sequence[Texts]) -> Tensor:
        answers = self._answers(rows)
        if (others := self._others(answers)) and not self._has_told_of_other_answers:
            self._has_told_of_other_answers = True
            print(
                f"{self._name} answers {shown(others[0])}, which is no class of the data. "
                "Such answers count as wrong.",
                file=sys.stderr,
            )
        indices = torch.tensor([self._index(answer) for answer in answers])
        return torch.nn.functional.one_hot(indices, len(self.classes)).double()

    def _answers(self, rows: Sequence[Texts]) -> list[str | None]:
        return [
            self._spelled(output)
            for part in in_calls(rows)
            for output in outputs_of(self._name, self._function, part)
        ]

    def _spelled(self, output: Any) -> str | None:
        """Return a label as a data file would spell it, or None for a missing value."""
        label = _unwrapped(output)
        if isinstance(label, (str, int)):
            return " ".join(str(label).split())
        if isinstance(label, float) and label.is_integer():
            return str(int(label))
        if str(label) in _MISSING_VALUES:
            return None
        raise unreadable(self._name, f"It returned {str(output)[:100]} for one text.")

    def _index(self, answer: str | None) -> int:
        other = len(self.classes) - 1
        return other if answer is None else self._indices.get(label_key(answer), other)

    def _others(self, answers: Sequence[str | None]) -> list[str]:
        return [a for a in answers if a is not None and label_key(a) not in self._indices]

    def _check_spellings(self, examples: Examples, class_of: Mapping[str, str]) -> None:
        """Refuse other answers that take a class's place, and allow those that come beside it."""
        rows = defaultdict(list)
        for texts, label in zip(examples.texts, examples.labels, strict=True):
            rows[label].append(texts)
        answers = {label: self._answers(sample_of(rows[label], _ROWS_PER_CLASS)) for label in rows}
        if all(answer is None for own in answers.values() for answer in own):
            raise unreadable(self._name, "It returned nothing but missing values.")
        given = {self._index(answer) for own in answers.values() for answer in own}
        for label, own in answers.items():
            index = self.classes.index(class_of[label])
            if index not in given and len(own) < len(rows[label]):  # a rule may fire on few rows
                own = self._answers(sample_of(rows[label], _ROWS_PER_UNANSWERED_CLASS))
                given.update(map(self._index, own))
            others = self._others(own)
            are_most = len(own) >= _FEWEST_ROWS_FOR_A_MAJORITY and len(others) > len(own) / 2
            if others and (index not in given or are_most):
                ((commonest, count),) = Counter(others).most_common(1)
                raise ValueError(
                    f"{self._name} answers {shown(commonest)} on {count} of {len(own)} rows with "
                    f"the label {shown(label)}, but the classes of the data are "
                    f"{', '.join(map(shown, self.classes[:-1][:20]))}. Match them with --label-map "
                    "LABEL=ANSWER. If that answer means no class, return None in its place."
                )


def _classes_by_label(examples: Examples, label_map: Mapping[str, str]) -> dict[str, str]:
    mapped = {label_key(label): answer for label, answer in label_map.items()}
    spellings: dict[str, str] = {}  # two labels may share a class, spelled in two ways
    classes = {}
    for label in examples.counts():
        name = next((mapped[key] for key in examples.spellings(label) if key in mapped), label)
        classes[label] = spellings.setdefault(label_key(name), name)
    return classes
