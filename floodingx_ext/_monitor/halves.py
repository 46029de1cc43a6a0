"""Deals each class's rows into two halves, which the rest of the monitor takes for classes."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor

from floodingx_ext._accordance import Label
from floodingx_ext._model import IGNORED

Gradient = dict[str, Tensor | None]


class Halves:
    """Rows alternate between the halves, also from one micro-batch to the next."""

    def __init__(self) -> None:
        self._labels: list[Label] = []
        self._places: dict[Label, int] = {}
        self._dealt: Counter[Label] = Counter()

    def of(self, labels: Sequence[Label]) -> list[Label]:
        return [label if label == IGNORED else self._next_half(label) for label in labels]

    def _next_half(self, label: Label) -> int:
        if label not in self._places:
            self._places[label] = len(self._labels)
            self._labels.append(label)
        self._dealt[label] += 1
        return 2 * self._places[label] + self._dealt[label] % 2

    def class_of(self, half: Label) -> Label:
        return half if half == IGNORED else self._labels[int(half) // 2]

    def joined(self, halves: Mapping[Label, Gradient]) -> dict[Label, Gradient]:
        """Add up the gradients of each class's halves."""
        classes: dict[Label, Gradient] = {}
        for half, gradient in halves.items():
            whole = classes.setdefault(self.class_of(half), dict.fromkeys(gradient))
            for name, part in gradient.items():
                if part is not None:
                    whole[name] = part if (other := whole[name]) is None else other + part
        return dict(sorted(classes.items()))
