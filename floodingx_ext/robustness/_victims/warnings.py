"""Signs, in a model's answers before the attack, that the figures would mislead."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest
from torch import Tensor

_FEWEST_OTHER_ROWS = 10
_LEAST_SHARE_OF_OTHER_ANSWERS = 0.2
_CLEAR_LEAD = 3  # in standard errors


def warnings_on(truth: Sequence[int], answers: Sequence[int], classes: Sequence[str]) -> list[str]:
    confusion = torch.zeros(len(classes), len(classes), dtype=torch.int64)
    for label, answer in zip(truth, answers, strict=True):
        confusion[label, answer] += 1
    found = list(filter(None, [_flipped_labels(confusion), _one_answer(confusion, classes)]))
    return found or list(filter(None, [_no_better_than_guessing(confusion, classes)]))


def _flipped_labels(confusion: Tensor) -> str | None:
    """Warn if the labels in another order would fit far better, and not by chance."""
    right = int(confusion.trace())
    shares = confusion / confusion.sum(1, keepdim=True).clamp(min=1)  # or a large class decides
    if shares[order := linear_sum_assignment(shares, maximize=True)].sum() <= shares.trace():
        return None
    best = int(confusion[order].sum())
    if best <= right or binomtest(best, best + right, alternative="greater").pvalue > 0.05:
        return None
    return (
        f"The labels look flipped: the model gets {right} of {int(confusion.sum())} right, and "
        f"would get {best} with its classes in another order. See --label-map."
    )


def _one_answer(confusion: Tensor, classes: Sequence[str]) -> str | None:
    """A model that ignores the text cannot be fooled, and so looks the most robust of all."""
    rows, favourite = int(confusion.sum()), int(confusion.sum(0).argmax())
    answered, labelled = int(confusion[:, favourite].sum()), int(confusion[favourite].sum())
    if not labelled or rows - labelled < _FEWEST_OTHER_ROWS:
        return None  # the rows cannot tell
    if rows - answered >= _LEAST_SHARE_OF_OTHER_ANSWERS * (rows - labelled):
        return None
    return (
        f"The model answers {classes[favourite]!r} on {answered} of {rows} rows, of which "
        f"{labelled} have that label. Its accuracy under attack reflects that, not robustness."
    )


def _no_better_than_guessing(confusion: Tensor, classes: Sequence[str]) -> str | None:
    rows, right = int(confusion.sum()), int(confusion.trace())
    commonest = int(confusion.sum(1).argmax())
    guessed = int(confusion[commonest].sum())
    if guessed == rows or (right > guessed and rows - guessed < _FEWEST_OTHER_ROWS):
        return None  # the rows cannot tell
    if binomtest(right, rows, guessed / rows, alternative="greater").pvalue <= 0.05:
        return None
    if _finds_its_classes(confusion):
        return None
    return (
        f"The model is not clearly better than the commonest answer: it gets {right} of {rows} "
        f"rows right, and always answering {classes[commonest]!r} gets {guessed}."
    )


def _finds_its_classes(confusion: Tensor) -> bool:
    """A filter for a rare class may be of great use, and yet lose to the commonest answer.

    A model that ignored the text would give each answer as often within its class as overall.
    """
    has_rows = confusion.sum(1) > 0
    sizes = confusion.sum(1)[has_rows]
    within = confusion.diagonal()[has_rows] / sizes
    overall = confusion.sum(0)[has_rows] / sizes.sum()
    error = (overall * (1 - overall) / sizes).sum().sqrt()
    return bool((within - overall).sum() > _CLEAR_LEAD * error)
