"""A verdict, as text for a terminal and as HTML for a page or a notebook."""

import dataclasses
import html
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from floodingx_ext._runs import OutputFolder
from floodingx_ext._utils import header
from floodingx_ext.data import Examples
from floodingx_ext.robustness._as_text import html_block, html_page, html_table, paragraph
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._edits import marked_as_html, marked_as_text
from floodingx_ext.robustness._verdict.judge import Comparison, Contender, judge
from floodingx_ext.robustness._verdict.trials import CLEAN, MARGIN, USUAL, WORST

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
        place = paragraph(f"The whole report is in {self.page}.")
        return html_block([*self._html_parts(_SHOWN_IN_NOTEBOOK), place])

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
            style = "{value:+.1f} ({low:+.1f} to {high:+.1f})"
            rows.append([title, *own, *(style.format(**c.gains[stage]) for c in self.comparisons)])
        for name, (title, style) in _OTHER_FIGURES.items():
            own = [mean([seed[name] for seed in f], style) for f in self.figures.values()]
            if any(own):
                rows.append([title, *own, *[""] * len(gains)])
        return rows

    def _html_parts(self, most: int | None = None) -> Iterator[str]:
        head, *rows = self._table()
        yield from (f"<p><b>{html.escape(text)}</b></p>" for text in self._opening())
        yield html_table(head, [list(map(html.escape, row)) for row in rows])
        yield from map(paragraph, (_EXPLANATION, *self.notes))
        yield "<h2>Where the models differ</h2>"
        yield paragraph(
            f"{self._count_of_disagreements()} Read the edits: one that changes the meaning is no "
            "real attack. The flags --max-changed and --min-similarity make the attacks stricter."
        )
        yield html_table(
            ["Example", "Label", "Fooled", "Not fooled", "Text with the smallest edit"],
            (
                [
                    *map(html.escape, (found.place, found.label, found.fooled, found.unfooled)),
                    marked_as_html(found.original, found.edited or found.original)
                    + ("" if found.edited else " <small>(wrong without an edit)</small>"),
                ]
                for found in self.disagreements[:most]
            ),
        )


def give_verdict(
    contenders: Sequence[Contender], attacked: Examples, notes: list[str], output: Path
) -> Verdict:
    """Judge each contender against the first, and write the page and the figures."""
    baseline, *others = contenders
    disagreements = [found for other in others for found in _differ(other, baseline, attacked)]
    verdict = Verdict(
        [judge(other, baseline) for other in others],
        {each.name: [trial.figures() for trial in each.trials] for each in contenders},
        len(attacked),
        notes,
        sorted(disagreements, key=lambda found: found.edited is None),
        output / PAGE,
    )
    title = "Which model is harder to attack?"
    folder = OutputFolder(output)
    folder.write_text(PAGE, html_page(title, [f"<h1>{title}</h1>", *verdict._html_parts()]))
    comparisons = list(map(dataclasses.asdict, verdict.comparisons))
    content = {"examples": verdict.examples, "comparisons": comparisons, "figures": verdict.figures}
    folder.write_json(FIGURES, header("Verdict", 1) | content | {"notes": notes})
    return verdict


def _differ(one: Contender, other: Contender, attacked: Examples) -> Iterator[Disagreement]:
    for number, trials in enumerate(zip(one.trials, other.trials, strict=True)):
        seed = f", seed {one.seeds[number]}" if len(one.seeds) > 1 else ""
        names = [one.name, other.name]
        for row, rights in enumerate(zip(*(trial.right[WORST] for trial in trials), strict=True)):
            if rights[0] != rights[1]:
                loser = rights.index(False)
                edit = trials[loser].smallest_edit[row]
                yield Disagreement(
                    f"{attacked.unit.capitalize()} {attacked.positions[row]}{seed}",
                    attacked.labels[row],
                    names[loser],
                    names[1 - loser],
                    " | ".join(attacked.texts[row]),
                    " | ".join(edit) if edit else None,
                )
