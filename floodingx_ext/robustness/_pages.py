"""Writes users' text into spreadsheets, Markdown, LaTeX and HTML so that it stays text."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence

import jinja2
from tabulate import tabulate

from floodingx_ext.robustness._changes import passages

WIDTH = 100  # of text for a terminal

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals["passages"] = passages


def render(template: str, *, is_page: bool = False, **values: object) -> str:
    """Return a whole page, or a block for a notebook."""
    return _TEMPLATES.get_template(template).render(is_page=is_page, **values)


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a text.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)
    return "\ufeff" + text.getvalue()  # without the mark, Excel misreads UTF-8


def text_table(rows: Sequence[Sequence[str]]) -> str:
    return str(tabulate(rows, tablefmt="plain", disable_numparse=True))


def narrow_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns that do not fit go into a further table, beside the first column again."""
    cells = [[textwrap.fill(cell, WIDTH // 3) for cell in row] for row in rows]
    tables, start = [], 1
    while start < len(cells[0]):
        for end in range(len(cells[0]), start, -1):
            table = text_table([[row[0], *row[start:end]] for row in cells])
            if max(map(len, table.splitlines())) <= WIDTH:
                break
        tables.append(table)
        start = end
    return "\n\n".join(tables)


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
