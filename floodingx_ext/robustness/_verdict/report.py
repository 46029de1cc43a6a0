"""A verdict, as text for a terminal and as HTML for a page or a notebook."""

import dataclasses
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext._runs import OutputFolder
from floodingx_ext._utils import header
from floodingx_ext.data import Examples
from floodingx_ext.robustness._attacked import CLEAN, MARGIN, USUAL, WORST, AttackedModel
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._edits import marked_as_text
from floodingx_ext.robustness._judge import Comparison, Pair, judge
from floodingx_ext.robustness._metrics import formatted
from floodingx_ext.robustness._pages import render

PAGE, FIGURES = "verdict.html", "verdict.json"

_STAGES = {
    WORST: "Worst-case accuracy",
    CLEAN: "Clean accuracy",
    USUAL: "Survives all usual attacks",
    MARGIN: "Survives those by margin too",
}
_OTHER_FIGURES = {
    "confidence": ("Mean confidence", ".1f"),
    "calibration_error": ("Calibration error", ".1f"),
    "words_changed": ("Words changed to fool it", ".1f"),
    "flood_level": ("Flood level", ".3g"),
}
_EXPLANATION = (
    "Figures are percentages, and differences are points with paired 95% intervals. In the worst "
    "case, an example counts only if it survives every attack, also when guided by the logit "
    "margin, and every text that was found against another model."
)
_SHOWN_IN_TEXT, _SHOWN_IN_NOTEBOOK = 3, 10
_wrapped = textwrap.TextWrapper(100, break_on_hyphens=False).fill


@dataclasses.dataclass(frozen=True)
class Disagreement:
    place: str
    label: str
    fooled: str
    unfooled: str
    original: str
    edited: str | None  # None if the answer was wrong without an edit

    def __str__(self) -> str:
        what = "is fooled" if self.edited else "is wrong without an edit"
        return f"{self.place} ({self.label}): {self.fooled} {what}, but {self.unfooled} is not."


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """What :func:`compare` found.

    ``comparisons`` holds one :class:`Comparison` for each model after the first. ``figures`` holds
    each model's own figures by its name, once for each seed. ``page`` is the report in HTML.
    """

    comparisons: list[Comparison]
    figures: dict[str, list[dict[str, Any]]]
    examples: int
    notes: list[str]
    disagreements: list[Disagreement]
    page: Path

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [_wrapped(text) + "\n" for text in self._opening()]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += ["", *(_wrapped(text) for text in (_EXPLANATION, *self.notes))]
        lines += ["", self._count_of_disagreements()]
        for found in self.disagreements[:_SHOWN_IN_TEXT]:
            text = marked_as_text(found.original, found.edited or found.original)
            lines += [f"  {found}", f"    {textwrap.shorten(text, 300, placeholder=' ...')}"]
        return "\n".join([*lines, f"The whole report is in {self.page}."])

    def _repr_html_(self) -> str:
        return self._html(is_page=False)

    def _html(self, is_page: bool) -> str:
        notes = [_EXPLANATION, *self.notes, self._count_of_disagreements()]
        return render(
            "verdict.html",
            is_page=is_page,
            opening=self._opening(),
            table=self._table(),
            notes=notes if is_page else [*notes, f"The whole report is in {self.page}."],
            disagreements=self.disagreements[: None if is_page else _SHOWN_IN_NOTEBOOK],
        )

    def _opening(self) -> list[str]:
        warnings = dict.fromkeys(text for found in self.comparisons for text in found.warnings)
        return [*map(str, self.comparisons), *(f"Warning: {text}" for text in warnings)]

    def _count_of_disagreements(self) -> str:
        return f"In the worst case, the models differ {len(self.disagreements):,} time(s)."

    def _table(self) -> list[list[str]]:
        def mean(values: list[float | None], style: str) -> str:
            known = [value for value in values if value is not None]
            return format(statistics.fmean(known), style) if known else ""

        several = len(self.comparisons) > 1
        gains = [f"{found.name} gains" if several else "Difference" for found in self.comparisons]
        rows = [[f"{self.examples:,} examples", *self.figures, *gains]]
        attacks = [name for name in self.comparisons[0].gains if name in ATTACKS]
        titles = _STAGES | {name: f"Survives {ATTACKS[name].title}" for name in attacks}
        for stage, title in titles.items():
            own = [mean([s["accuracy"][stage] for s in f], ".1f") for f in self.figures.values()]
            rows.append([title, *own, *(formatted(c.gains[stage], True) for c in self.comparisons)])
        for name, (title, style) in _OTHER_FIGURES.items():
            own = [mean([seed[name] for seed in f], style) for f in self.figures.values()]
            if any(own):
                rows.append([title, *own, *[""] * len(gains)])
        return rows


def give_verdict(
    models: Mapping[str, Sequence[AttackedModel]],
    figures: dict[str, list[dict[str, Any]]],
    attacked: Examples,
    notes: list[str],
    output: Path,
) -> Verdict:
    """Judge each method or model against the first, and write the page and the figures."""
    baseline, *others = models
    pairs = {name: list(zip(models[name], models[baseline], strict=True)) for name in others}
    disagreements = [
        found for own in pairs.values() for pair in own for found in _differ(pair, attacked)
    ]
    verdict = Verdict(
        [judge(name, baseline, own) for name, own in pairs.items()],
        figures,
        len(attacked),
        notes,
        sorted(disagreements, key=lambda found: found.edited is None),
        output / PAGE,
    )
    folder = OutputFolder(output)
    folder.write_text(PAGE, verdict._html(is_page=True))
    comparisons = list(map(dataclasses.asdict, verdict.comparisons))
    content = {"examples": verdict.examples, "comparisons": comparisons, "figures": verdict.figures}
    folder.write_json(FIGURES, header("Verdict", 1) | content | {"notes": notes})
    return verdict


def _differ(pair: Pair, attacked: Examples) -> Iterator[Disagreement]:
    for row, rights in enumerate(zip(*(model.right[WORST] for model in pair), strict=True)):
        if rights[0] != rights[1]:
            winner, loser = pair if rights[0] else pair[::-1]
            edits = (loser.fooling or {}).get(row)
            yield Disagreement(
                f"{attacked.unit.capitalize()} {attacked.positions[row]}",
                attacked.labels[row],
                loser.title,
                winner.title,
                " | ".join(attacked.texts[row]),
                " | ".join(edits[0]) if edits else None,
            )
