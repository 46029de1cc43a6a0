"""The ways of training that a grid tells apart, with their names in a folder and on a page."""

import re
from typing import NamedTuple

from floodingx_ext.finetune._train import TWO_RUNS

_TITLES = {
    "plain": "Plain",
    "label-smoothing": "Label smoothing",
    "consistency": "Consistency training",
    "pgd": "PGD",
    "freelb": "FreeLB",
    "tavat": "TAVAT",
    "infobert": "InfoBERT",
    "flooding": "Flooding",
    "flooding-x": "Flooding-X",
    TWO_RUNS: "Flooding-X, two runs",
}
_SUBJECTS = {"plain": "Plain training", TWO_RUNS: "Two-run Flooding-X"}
_FOLDER = re.compile(r"(.+?)(?:-(\d+(?:\.\d+)?(?:e[+-]\d+)?))?(\+edits)?-seed(\d+)")


class Recipe(NamedTuple):
    method: str
    adds_edits: bool = False
    swept_level: float | None = None  # one of --levels

    @classmethod
    def of_folder(cls, name: str) -> "tuple[Recipe, int] | None":
        """Also return the seed.

        >>> Recipe.of_folder("flooding-0.1-seed2")
        (Recipe(method='flooding', adds_edits=False, swept_level=0.1), 2)
        """
        if not (match := _FOLDER.fullmatch(name)) or match[1] not in _TITLES:
            return None
        method, level, edits, seed = match.groups()
        return cls(method, bool(edits), float(level) if level else None), int(seed)

    @property
    def name(self) -> str:
        level = "" if self.swept_level is None else f"-{self.swept_level}"
        return f"{self.method}{level}{'+edits' if self.adds_edits else ''}"

    @property
    def order(self) -> tuple[bool, int, float]:
        """The paper's order, with the runs on edits after all others."""
        return self.adds_edits, list(_TITLES).index(self.method), self.swept_level or 0

    @property
    def title(self) -> str:
        """Its name in a table's row."""
        return self._qualified(_TITLES[self.method])

    @property
    def subject(self) -> str:
        """Its name in a verdict's sentence."""
        return self._qualified(_SUBJECTS.get(self.method, _TITLES[self.method]))

    def _qualified(self, title: str) -> str:
        if self.swept_level is not None:
            return f"{title} at {self.swept_level}"
        if self.adds_edits:
            return "Training on edits" if self.method == "plain" else f"{title} with edits"
        return title


PLAIN = Recipe("plain")
