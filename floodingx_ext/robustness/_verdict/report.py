"""A verdict, as text for a terminal, as HTML for a page or a notebook, and as JSON."""

import base64
import dataclasses
import functools
import io
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from floodingx_ext._runs import OutputFolder
from floodingx_ext._utils import header
from floodingx_ext.data import Examples, shown
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT
from floodingx_ext.robustness._changes import marked_as_text
from floodingx_ext.robustness._judging.attacked import (
    CLEAN,
    EVERY_EDIT,
    MARGIN,
    STAGE_TITLES,
    WORST,
    AttackedModel,
)
from floodingx_ext.robustness._judging.classes import ClassFigures
from floodingx_ext.robustness._judging.comparison import Comparison
from floodingx_ext.robustness._judging.judge import Pair
from floodingx_ext.robustness._judging.metrics import formatted
from floodingx_ext.robustness._pages import WIDTH, narrow_table, render
from floodingx_ext.robustness._verdict.figure import draw_sweep
from floodingx_ext.robustness._verdict.sweep import Sweep

PAGE, FIGURES, PLOT = "verdict.html", "verdict.json", "sweep.png"

_OTHER_FIGURES = {
    "confidence": ("Mean confidence", ".1f"),
    "calibration_error": ("Calibration error", ".1f"),
    "words_changed": ("Words that a search changes", ".1f"),
    "flood_level": ("Flood level", ".3g"),
}
_EXPLANATIONS = {
    CLEAN: "Figures are percentages, and differences are points with paired 95% intervals.",
    EVERY_EDIT: "For exact accuracy, an example counts only if it survives every edit of one word.",
    WORST: "For the worst case, it must survive the searches, which may change many words, and "
    "every text that they found against another model.",
}
_CONDITIONS = {
    EVERY_EDIT: "under every edit of one word",
    WORST: "in the worst case of the searches",
}
_EDITS_PER_MODEL, _SHOWN_IN_NOTEBOOK = 2, 10
_wrapped = textwrap.TextWrapper(WIDTH, break_on_hyphens=False, break_long_words=False).fill
_indented = textwrap.TextWrapper(WIDTH, "  ", "    ").fill


@dataclasses.dataclass(frozen=True)
class Disagreement:
    place: str
    label: str
    fooled: str
    unfooled: str
    original: str
    edited: str | None  # None if the answer was wrong without an edit


class Portrait(NamedTuple):
    """How easily one model or method is fooled."""

    sentence: str
    edits: Sequence[Mapping[str, Any]]  # records of successes


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """What :func:`compare` found.

    ``comparisons`` holds one :class:`Comparison` for each model after the first. ``figures`` holds
    each model's own figures by its name, once for each seed. ``page`` is the report in HTML, and
    ``next_command``, if any, carries out the ``next_step``. ``model_to_use`` is the folder or name
    of the hardest model, or else of the first. ``classes`` holds each model's clean and exact
    accuracy by class. ``failures`` says why a gate has not ``passed``. ``sweep`` holds the figures
    of each flood level, if there are several.
    """

    comparisons: list[Comparison]
    figures: dict[str, list[dict[str, Any]]]
    examples: int
    notes: list[str]
    disagreements: list[Disagreement]
    page: Path
    next_step: str
    next_command: str | None
    model_to_use: str | None
    edit_set: int | None  # the version of the exact attacks' edits
    portraits: Sequence[Portrait]
    reports: Mapping[str, Mapping[str, str]]
    classes: Mapping[str, ClassFigures]
    failures: Sequence[str]
    sweep: Sweep | None

    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        lines = [_wrapped(text) + "\n" for text in self._opening()]
        lines += [narrow_table(rows) + "\n" for rows in self._tables(is_brief=True)]
        for sentence, edits in self.portraits:
            lines.append(_wrapped(sentence))
            for each in edits:
                change = _line(f"{each['label']} -> {each['answer']}", None)
                lines.append(_indented(f"{change}: {_line(each['original'], each['adversarial'])}"))
        drawn = f", and the levels are drawn in {PLOT} beside it" if self.sweep else ""
        lines += map(_wrapped, [*self._notes(), f"The whole report is in {self.page}{drawn}."])
        ending = f":\n  {self.next_command}" if self.next_command else "."
        return "\n".join([*lines, "", _wrapped(self.next_step) + ending])

    def _repr_html_(self) -> str:
        return self._html(is_page=False)

    def as_json(self) -> dict[str, Any]:
        """Return what ``verdict.json`` holds."""
        names = ["examples", "figures", "classes", "notes", "edit_set", "passed", "failures"]
        names += ["next_step", "next_command", "model_to_use"]
        comparisons = list(map(dataclasses.asdict, self.comparisons))
        return (
            header("Verdict", 1)
            | {"comparisons": comparisons, "sweep": self.sweep and dataclasses.asdict(self.sweep)}
            | {n: getattr(self, n) for n in names}
        )

    def _html(self, is_page: bool) -> str:
        return render(
            "verdict.html",
            is_page=is_page,
            verdict=self,
            opening=self._opening(),
            tables=self._tables(),
            plot=self._png and base64.b64encode(self._png).decode(),
            notes=self._notes(),
            disagreements=self.disagreements[: None if is_page else _SHOWN_IN_NOTEBOOK],
        )

    @functools.cached_property
    def _png(self) -> bytes | None:
        if self.sweep is None:
            return None
        rivals = {
            name: {
                stage: statistics.fmean(seed["accuracy"][stage] for seed in seeds)
                for stage in (CLEAN, EVERY_EDIT)
            }
            for name, seeds in self.figures.items()
            if name != self.comparisons[0].name  # the best level
        }
        draw_sweep(self.sweep, rivals).savefig(content := io.BytesIO(), format="png")
        return content.getvalue()

    def _tables(self, is_brief: bool = False) -> list[list[list[str]]]:
        levels = [self.sweep.table()] if self.sweep else []
        return [*levels, self._table(is_brief), self._class_table()]

    def _opening(self) -> list[str]:
        warnings = dict.fromkeys(text for found in self.comparisons for text in found.warnings)
        return [
            *(found.headline for found in self.comparisons),
            *([f"The model to use: {self.model_to_use}"] if self.model_to_use else []),
            *(f"Warning: {text}" for text in warnings),
            *(f"Check failed: {failure}" for failure in self.failures),
            *(found.details for found in self.comparisons),
            *([str(self.sweep)] if self.sweep else []),
        ]

    def _notes(self) -> list[str]:
        first, count = self.comparisons[0], len(self.disagreements)
        meaning = " ".join(text for stage, text in _EXPLANATIONS.items() if stage in first.gains)
        if self.edit_set:
            meaning += f" The exact attacks used version {self.edit_set} of the edits."
        where = f"on {count:,} example(s)" if count else "on no example"
        differ = f"{_CONDITIONS[first.rests_on].capitalize()}, the models differ {where}."
        return [meaning, *self.notes, differ]

    def _table(self, is_brief: bool) -> list[list[str]]:
        def mean(values: list[float | None], style: str) -> str:
            known = [value for value in values if value is not None]
            return format(statistics.fmean(known), style) if known else ""

        stages, gains = self.comparisons[0].gains, self._gain_titles()
        rows = [[f"{self.examples:,} examples", *self.figures, *gains]]
        titles = {stage: title for stage, title in STAGE_TITLES.items() if stage in stages}
        titles |= {name: f"Survives {ATTACKS[name].title}" for name in stages if name in ATTACKS}
        for stage, title in titles.items():
            if is_brief and stage.endswith(MARGIN):
                continue
            own = [mean([s["accuracy"][stage] for s in f], ".1f") for f in self.figures.values()]
            rows.append([title, *own, *(formatted(c.gains[stage], True) for c in self.comparisons)])
        for name, (title, style) in () if is_brief else _OTHER_FIGURES.items():
            own = [mean([seed[name] for seed in f], style) for f in self.figures.values()]
            if any(own):
                rows.append([title, *own, *[""] * len(gains)])
        return rows

    def _class_table(self) -> list[list[str]]:
        rows = [["Class, and its examples", *self.classes, *self._gain_titles()]]
        for label, first in next(iter(self.classes.values())).items():
            for stage in (CLEAN, self.comparisons[0].rests_on):
                own = [formatted(model[label][stage]) for model in self.classes.values()]
                gains = [formatted(c.class_gains[label][stage], True) for c in self.comparisons]
                rows.append([f"{shown(label)}, {first['examples']:,}: {stage}", *own, *gains])
        return rows

    def _gain_titles(self) -> list[str]:
        several = len(self.comparisons) > 1
        return [f"{found.name} gains" if several else "Difference" for found in self.comparisons]


def write_verdict(verdict: Verdict) -> None:
    folder = OutputFolder(verdict.page.parent)
    if png := verdict._png:
        folder.write_files(lambda staging: (staging / PLOT).write_bytes(png))
    folder.write_text(PAGE, verdict._html(is_page=True))
    folder.write_json(FIGURES, verdict.as_json())


def _line(original: str, edited: str | None) -> str:
    """A long text is shown from shortly before its first edit."""
    text = marked_as_text(original, edited or original)
    start = max(text.find(" -> ") - 150, 0)
    shortened = textwrap.shorten(text[start:], 300, placeholder=" ...")
    return f"... {shortened}" if start else shortened


def portrait(name: str, seeds: Sequence[AttackedModel], stage: str) -> Portrait:
    clean, attacked = (
        100 * statistics.fmean(x for m in seeds for x in m.right[s]) for s in (CLEAN, stage)
    )
    # The shortest texts read fastest, and each attack gives its own.
    attacks = [a for n, a in seeds[0].attacks.items() if (n in EXACT) == (stage == EVERY_EDIT)]
    found = [[record for record in a.records if record["outcome"] == "succeeded"] for a in attacks]
    shortest = {
        r["adversarial"]: r
        for own in found
        for r in sorted(own, key=lambda r: len(r["original"]))[:1]
    }
    edits = list(shortest.values())[:_EDITS_PER_MODEL]
    return Portrait(
        f"{name} is right on {clean:.1f}% of the examples, and on {attacked:.1f}% "
        f"{_CONDITIONS[stage]}.{' These edits fool it:' if edits else ''}",
        edits,
    )


def disagreements_of(pair: Pair, stage: str, attacked: Examples) -> Iterator[Disagreement]:
    pair = pair[0].with_extra_rows, pair[1].with_extra_rows
    for row, rights in enumerate(zip(*(model.right[stage] for model in pair), strict=True)):
        if rights[0] != rights[1]:
            winner, loser = pair if rights[0] else pair[::-1]
            original, edited = " | ".join(attacked.texts[row]), None
            if stage == WORST and (texts := (loser.fooling or {}).get(row)):
                edited = " | ".join(texts[0])
            records = (a.records[row] for name, a in loser.attacks.items() if name in EXACT)
            if stage != WORST and (record := next((r for r in records if r["adversarial"]), None)):
                original, edited = record["original"], record["adversarial"]
            place = f"{attacked.unit.capitalize()} {attacked.positions[row]}"
            yield Disagreement(
                place, attacked.labels[row], loser.title, winner.title, original, edited
            )
