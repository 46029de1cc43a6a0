"""Writes users' text into spreadsheets, Markdown, LaTeX and HTML so that it stays text."""

import csv
import html
import io
import re
from collections.abc import Iterable, Sequence

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
# Every rule is scoped, because in a notebook the style would reach all other cells.
_STYLE = """
.floodingx { font: 15px/1.4 system-ui, sans-serif; margin: 2em auto; max-width: 70em }
.floodingx table { border-collapse: collapse; margin: 1em 0 }
.floodingx th, .floodingx td {
  border-bottom: 1px solid #ccc; padding: .3em .6em; text-align: left; vertical-align: top
}
.floodingx del { background: #f884 } .floodingx ins { background: #4d44 }
.floodingx small { opacity: .7 }
"""


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a text.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)
    return "\ufeff" + text.getvalue()  # without the mark, Excel misreads UTF-8


def as_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def markdown_table(head: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str]) -> str:
    lines = [
        f"| {' | '.join(map(as_markdown, row))} |" for row in [head, ["---"] * len(head), *rows]
    ]
    return "\n".join([*lines, "", *(f"- {as_markdown(note)}" for note in notes), ""])


def as_latex(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        return _LATEX.get(match[0], f"\\{match[0]}")

    return re.sub(r"[\\~^<>|\[*&%$#_{}]", escaped, " ".join(text.split()))


def paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def html_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """``head`` is text, and the cells of ``rows`` are HTML."""
    lines = ["".join(f"<th>{html.escape(cell)}</th>" for cell in head)] if head else []
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return "\n".join(["<table>", *(f"<tr>{line}</tr>" for line in lines), "</table>"])


def html_block(parts: Iterable[str]) -> str:
    return "\n".join([f'<style>{_STYLE}</style><div class="floodingx">', *parts, "</div>"])


def html_page(title: str, parts: Iterable[str]) -> str:
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
    return f"{head}\n{html_block(parts)}</html>\n"
