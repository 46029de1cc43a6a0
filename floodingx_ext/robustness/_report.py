"""An attack's examples, as a page and as a spreadsheet."""

import difflib
import html
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from floodingx_ext.robustness._as_text import as_csv
from floodingx_ext.robustness._attacks import ATTACKS
from floodingx_ext.robustness._metrics import MEANINGS, OUTCOMES, TITLES, formatted

Record = Mapping[str, Any]

_COLUMNS = ("row", "outcome", "label", "answer", "queries", "original", "adversarial", "other_text")
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; margin: 2em auto; max-width: 70em; padding: 0 1em }
table { border-collapse: collapse } th { text-align: left }
th, td { border-bottom: 1px solid #ccc; padding: .3em .6em; vertical-align: top }
del { background: #fdd } ins { background: #dfd } small { color: #555 }
"""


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


def page(description: Record, result: Record, records: Sequence[Record]) -> str:
    rows = []
    for record in sorted(records, key=lambda record: OUTCOMES.index(record["outcome"])):
        cells = [html.escape(str(record[column])) for column in _COLUMNS[:5]]
        text = _marked_changes(record["original"], record["adversarial"] or record["original"])
        if record["other_text"] is not None:
            text += f"<br><small>Unchanged: {html.escape(record['other_text'])}</small>"
        rows.append(_table_row([*cells, text]))
    attack = description["settings"]["attack"]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>Robustness report</title>',
            f"<style>{_STYLE}</style><h1>Robustness of {html.escape(description['model'])}</h1>",
            f"<p>{_opening(attack, result)}</p>",
            f"<table>{''.join(map(_table_row, _figures(result)))}</table>",
            *(f"<p>{html.escape(line)}</p>" for line in _remarks(attack, result)),
            "<p>Read the successes: an edit that changes the meaning is no real attack.</p>",
            f"<table>{_table_row([*_COLUMNS[:5], 'text'], 'th')}",
            *rows,
            f"</table><h2>Settings</h2><pre>{html.escape(json.dumps(description, indent=2))}</pre>",
            "</html>\n",
        ]
    )


def _table_row(cells: Sequence[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _marked_changes(original: str, adversarial: str) -> str:
    old, new = (re.findall(r"\S+\s*", text) for text in (original, adversarial))
    parts = []
    for change, *bounds in difflib.SequenceMatcher(None, old, new).get_opcodes():
        before, after = "".join(old[slice(*bounds[:2])]), "".join(new[slice(*bounds[2:])])
        before, after = html.escape(before), html.escape(after)
        parts.append(before if change == "equal" else f"<del>{before}</del><ins>{after}</ins>")
    return "".join(parts)
