"""The cosine between the classes' true mean gradients, and the gradient noise scale.

Noise lengthens a class's gradient, and so shrinks its cosines. The two halves of its rows have
independent noise, so that their product is on average the square of the true gradient. Each figure
is therefore a ratio of sums over steps. Its error is a jackknife over folds of those steps.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._accordance import Label
from floodingx_ext._model import rows_by_class

Pairs = dict[Label, dict[Label, float]]

_FOLDS, _FEWEST_FOLDS = 20, 10
_CLEARLY_POSITIVE = 4  # standard errors; a weaker denominator would make the ratio wild


class Denoiser:
    def __init__(self) -> None:
        self._steps = 0
        self._classes: set[Label] = set()
        self._places: dict[Label, int] = {}  # of the classes that have had two rows in a step
        # By fold and pair, over the steps in which both classes had two rows: the product of their
        # means, and that of the first one's halves.
        self._pairs = torch.zeros(2, _FOLDS, 0, 0, dtype=torch.float64, device="cpu")
        # By fold: the variance of one row's gradient, and the square of the true gradient.
        self._noise = self._pairs.new_zeros(2, _FOLDS)

    def add(self, labels: Sequence[Label], counts: Sequence[int], dots: Tensor) -> None:
        """Take the products of a step's halves, with the class and number of rows of each."""
        fold, rows, sizes = self._steps % _FOLDS, sum(counts), dots.new_tensor(counts)
        self._steps += 1
        self._classes.update(labels)
        dots = dots * rows**2  # under a mean loss, a short batch would outweigh the others
        split = {label: own for label, own in rows_by_class(labels).items() if len(own) == 2}
        one, other = ([own[half] for own in split.values()] for half in (0, 1))
        means, totals = dots / sizes / sizes[:, None], sizes[one] + sizes[other]
        squares = means[one, other]

        places = [self._places.setdefault(label, len(self._places)) for label in split]
        if growth := len(self._places) - self._pairs.size(2):
            self._pairs = F.pad(self._pairs, (0, growth, 0, growth))
        joined = (dots[one] + dots[other]).T
        products = (joined[one] + joined[other]) / totals / totals[:, None]
        index = torch.tensor(places, dtype=torch.long, device="cpu")
        self._pairs[0, fold, index[:, None], index] += products
        self._pairs[1, fold, index[:, None], index] += squares[:, None]

        # The sum of the squares of single rows' gradients. A class of one row shows its own.
        by_half = dots.diagonal().clone()
        by_half[one + other] = 0
        distances = means[one, one] + means[other, other] - 2 * squares
        variances = distances / (1 / sizes[one] + 1 / sizes[other])
        of_rows, of_all = by_half.sum() + totals @ (squares + variances), dots.sum()
        self._noise[0, fold] += (of_rows - of_all / rows) / (rows - 1)
        self._noise[1, fold] += (of_all - of_rows) / (rows * (rows - 1))

    def metrics(self) -> dict[str, float]:
        value = error = scale = math.nan
        if len(self._classes) == (count := len(self._places)) > 1:
            first, second = torch.triu_indices(count, count, 1, device="cpu")
            cosines = self._cosines()[:, first, second].mean(1)
            value, error = (own.item() for own in self._estimate(cosines))
        if _is_clearly_positive(self._noise[1]):
            scale = max((self._noise[0].sum() / self._noise[1].sum()).item(), 0)
        return {"denoised_accordance": value, "denoised_error": error, "noise_scale": scale}

    def class_pairs(self) -> tuple[Pairs, Pairs]:
        """Return the cosine of every two classes, and its standard error."""
        labels = sorted(self._classes)
        places = [self._places.get(label, -1) for label in labels]
        values, errors = (
            F.pad(own, (0, 1, 0, 1), value=math.nan)[places][:, places].fill_diagonal_(same)
            for own, same in zip(self._estimate(self._cosines()), (1, 0), strict=True)
        )
        return _by_label(labels, values), _by_label(labels, errors)

    def _cosines(self) -> Tensor:
        """Return those of all steps, and then those without each fold."""
        folds = self._pairs[:, : self._steps]
        total = folds.sum(1, keepdim=True)
        products, squares = torch.cat([total, total - folds], 1)
        is_clear = _is_clearly_positive(folds[1])
        cosines = products / (squares * squares.mT).sqrt()
        return torch.where(is_clear & is_clear.T, cosines, math.nan)

    @staticmethod
    def _estimate(cosines: Tensor) -> tuple[Tensor, Tensor]:
        partial = cosines[1:]
        spread = (partial - partial.mean(0)).square().mean(0)
        return cosines[0].clamp(-1, 1), (spread * (len(partial) - 1)).sqrt()


def _is_clearly_positive(folds: Tensor) -> Tensor:
    """A fold without a step is zero, and does not count."""
    count, total = (folds != 0).sum(0), folds.sum(0)
    variance: Tensor = (folds.square().sum(0) - total.square() / count).clamp(min=0)
    variance *= count / (count - 1)
    return count.ge(_FEWEST_FOLDS).logical_and(total > _CLEARLY_POSITIVE * variance.sqrt())


def _by_label(labels: Sequence[Label], matrix: Tensor) -> Pairs:
    rows = zip(labels, matrix.tolist(), strict=True)
    return {label: dict(zip(labels, row, strict=True)) for label, row in rows}
