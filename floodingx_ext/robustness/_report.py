"""An attack's examples, as a page and as a spreadsheet."""

import html
import json
from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext.robustness._as_text import as_csv, html_page, html_table, paragraph
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._edits import marked_as_html
from floodingx_ext.robustness._metrics import MEANINGS, OUTCOMES, TITLES, formatted

Record = Mapping[str, Any]

_COLUMNS = ("row", "outcome", "label", "answer", "queries", "original", "adversarial", "other_text")


def spreadsheet(records: Sequence[Record]) -> str:
    return as_csv([_COLUMNS, *([record[column] for column in _COLUMNS] for record in records)])


def headline(attack: str, result: Record) -> list[str]:
    figures = [
        f"{title} {value}".ljust(24) + f"  {meaning}" for title, value, meaning in _figures(result)
    ]
    return [_opening(attack, result), *figures, *_remarks(attack, result)]


def _opening(attack: str, result: Record) -> str:
    return f"{ATTACKS[attack].title} on {result['examples']} examples, with 95% intervals:"


def _figures(result: Record) -> list[tuple[str, str, str]]:
    return [(title, formatted(result[name]), MEANINGS[name]) for name, title in TITLES.items()]


def _remarks(attack: str, result: Record) -> list[str]:
    kind = ATTACKS[attack]
    lines = [
        "{succeeded} succeeded, {failed} failed, {exhausted} ran out of queries (counted as "
        "failed), {skipped} skipped because the model was already wrong.".format(**result),
    ]
    if kind.stands_in_for:
        lines.append(
            f"{kind.title} is a substitute: its figures are not those of a published attack."
        )
    return lines + [f"Warning: {warning}" for warning in result["warnings"]]


def summary_html(attack: str, result: Record) -> str:
    figures = html_table([], [list(map(html.escape, row)) for row in _figures(result)])
    remarks = map(paragraph, _remarks(attack, result))
    return "\n".join([paragraph(_opening(attack, result)), figures, *remarks])


def page(description: Record, result: Record, records: Sequence[Record]) -> str:
    rows = []
    for record in sorted(records, key=lambda record: OUTCOMES.index(record["outcome"])):
        cells = [html.escape(str(record[column])) for column in _COLUMNS[:5]]
        text = marked_as_html(record["original"], record["adversarial"] or record["original"])
        if record["other_text"] is not None:
            text += f"<br><small>Unchanged: {html.escape(record['other_text'])}</small>"
        rows.append([*cells, text])
    parts = [
        f"<h1>Robustness of {html.escape(description['model'])}</h1>",
        summary_html(description["settings"]["attack"], result),
        paragraph("Read the successes: an edit that changes the meaning is no real attack."),
        html_table([*_COLUMNS[:5], "text"], rows),
        f"<h2>Settings</h2><pre>{html.escape(json.dumps(description, indent=2))}</pre>",
    ]
    return html_page("Robustness report", parts)
