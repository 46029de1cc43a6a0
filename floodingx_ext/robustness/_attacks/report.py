"""An attack's examples, as a page and as a spreadsheet."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext.data import shown
from floodingx_ext.robustness._attacks.kinds import ATTACKS, EXACT
from floodingx_ext.robustness._judging.attacked import CLEAN, STAGE_TITLES
from floodingx_ext.robustness._judging.classes import ClassFigures, extra_rows_note
from floodingx_ext.robustness._judging.metrics import MEANINGS, OUTCOMES, TITLES, formatted
from floodingx_ext.robustness._pages import as_csv, render, text_table

Record = Mapping[str, Any]

_COLUMNS = ("row", "outcome", "label", "answer", "queries", "original", "adversarial", "other_text")


def spreadsheet(records: Sequence[Record]) -> str:
    return as_csv([_COLUMNS, *([record[column] for column in _COLUMNS] for record in records)])


def summary(attack: str, result: Record) -> tuple[str, list[tuple[str, str, str]], list[str]]:
    """Return the opening line, each figure with its title and meaning, and the remarks."""
    opening = f"{ATTACKS[attack].title} on {result['examples']} examples, with 95% intervals:"
    figures = [(title, formatted(result[name]), MEANINGS[name]) for name, title in TITLES.items()]
    return opening, figures, _remarks(attack, result)


def headline(attack: str, result: Record) -> list[str]:
    opening, figures, remarks = summary(attack, result)
    return [opening, *text_table(figures).splitlines(), *remarks]


def class_table(classes: ClassFigures, stage: str, title: str) -> list[list[str]]:
    rows = [
        [shown(label), f"{own['examples']:,}", formatted(own[CLEAN]), formatted(own[stage])]
        for label, own in classes.items()
    ]
    return [["Class", "Examples", STAGE_TITLES[CLEAN], title], *rows]


def _remarks(attack: str, result: Record) -> list[str]:
    kind = ATTACKS[attack]
    lines = [
        "{succeeded} succeeded, {failed} failed, {exhausted} ran out of queries (counted as "
        "failed), {skipped} skipped because the model was already wrong.".format(**result)
    ]
    if attack in EXACT:
        lines = [
            f"This figure is exact for version {result['edit_set']} of the edits. "
            "{failed} examples survive every edit, {succeeded} are fooled, and {skipped} are "
            "wrong without an edit.".format(**result)
        ]
    if kind.stands_in_for:
        lines.append(
            f"{kind.title} is a substitute: its figures are not those of a published attack."
        )
    return [*lines, *result["notes"], *(f"Warning: {warning}" for warning in result["warnings"])]


def page(description: Record, result: Record, records: Sequence[Record]) -> str:
    attack = description["settings"]["attack"]
    return render(
        "attack.html",
        is_page=True,
        description=description,
        summaries=[summary(attack, result)],
        classes=class_table(result["classes"], attack, f"Survives {ATTACKS[attack].title}"),
        notes=extra_rows_note(result["classes"], result["examples"]),
        records=sorted(records, key=lambda record: OUTCOMES.index(record["outcome"])),
        settings=json.dumps(description, indent=2),
    )
