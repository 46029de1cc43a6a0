"""CSV, TSV and sheets: finds the separator, the header, and whether quotes are syntax or text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from floodingx_ext.data import _names as names
from floodingx_ext.data._bytes import lines_of
from floodingx_ext.data._table import MAX_BYTES, SEPARATORS, ReadOptions, Table, shown

_TITLE_LINES = 20
_SAMPLE_LINES = 200
_MOST_LINES_IN_A_ROW = 100_000
_LONGEST_NAME = 1000
_QUOTED = re.compile(r' *"[^"]*(?:""[^"]*)*" *')

Records = Iterator[tuple[int, list[str]]]


class _RowError(ValueError):
    def __init__(self, source: str, line: int, cause: str):
        super().__init__(f"{source}, line {line} {cause}")
        self.line = line


def read_separated(source: str, text: str, options: ReadOptions) -> Table:
    if not text or text.isspace():
        raise ValueError(f"{source} is empty.")
    # The limit is the whole process's. Putting it back could cut short another thread's reading.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    if options.separator == " " and not _is_spaced_table(source, text, options):
        return _read_labelled_lines(source, text, options)
    named = None if options.header is False else _named_header(text, options)
    separator = named[1] if named else options.separator
    separator = separator or _steadiest_separator(source, text, options.quoting)
    start = named[0] if named else _first_row(text, separator)
    table = _parse(source, text, start, separator, options.quoting)
    above = enumerate(itertools.islice(lines_of(text), start), 1)
    titles = [number for number, line in above if line.strip(" \t,;|")]
    return _with_header(table, bool(named), titles, options)


def read_cells(source: str, filled: list[tuple[int, list[str]]], options: ReadOptions) -> Table:
    """Read a sheet's numbered rows, all of one width, with the same rules for the header."""
    top = [cells for _, cells in filled[:_TITLE_LINES]]
    named = [
        i
        for i, cells in enumerate(top)
        if options.header is not False and names_both(cells, options)
    ]
    start = (named or [i for i, cells in enumerate(top) if sum(map(bool, cells)) > 1] or [0])[0]
    used = [c for c in range(len(top[0])) if any(row[c] for _, row in filled[start:])]
    body = [[row[c] for c in used] for _, row in filled[start:]]
    columns, numbers = [str(c + 1) for c in range(len(used))], [number for number, _ in filled]
    table = Table(source, columns, body, numbers[start:], "row", has_header=False)
    return _with_header(table, bool(named), numbers[:start], options)


def _is_spaced_table(source: str, text: str, options: ReadOptions) -> bool:
    """Whether spaces part cells, as in R's tables, so that a text of several words has quotes."""
    if options.quoting:
        return options.quoting != "none"
    start = named[0] if (named := _named_header(text, options)) else 0
    try:
        rows = _parse(source, text, start, " ", None).rows
    except _RowError:
        sample = [
            line.strip() for line in itertools.islice(lines_of(text), _SAMPLE_LINES) if line.strip()
        ]
        # Nearly all such lines have a quote at an end, and then the table's own error is wanted.
        return 2 * sum('"' in (line[0], line[-1]) for line in sample) > len(sample)
    return bool(named) or any(" " in cell for row in rows for cell in row)


def _read_labelled_lines(source: str, text: str, options: ReadOptions) -> Table:
    """Read lines such as "pos a fine film", whose label is the first word or the last."""
    filled = {number: line.strip() for number, line in enumerate(lines_of(text), 1) if line.strip()}
    firsts = [[*line.split(None, 1), ""][:2] for line in filled.values()]
    lasts = [["", *line.rsplit(None, 1)][-2:] for line in filled.values()]
    named = options.header is not False and names_both(firsts[0], options)
    if named:
        is_last = names.key(lasts[0][1]) in _known_names(options)[0]
    elif options.label in ("1", "2"):
        is_last = options.label == "2"
    else:  # labels are few, but more than one, and are no punctuation
        starts, ends = {row[0] for row in firsts}, {row[1] for row in lasts}
        is_last = all(end[-1].isalnum() for end in ends) and len(ends) > 1
        is_last &= len(ends) < len(starts) or len(starts) == 1
    table = Table(source, ["1", "2"], lasts if is_last else firsts, list(filled), has_header=False)
    if named or options.header:
        _take_header(table)
    else:
        table.columns = ["text", "label"] if is_last else ["label", "text"]
        table.notes.append(
            f"Took the {'last' if is_last else 'first'} word of a line as its label."
        )
    return table


def _with_header(table: Table, is_named: bool, titles: list[int], options: ReadOptions) -> Table:
    start, unit = next(iter(table.positions), 1), table.unit
    if (
        is_named
        or options.header
        or (options.header is None and _starts_with_header(table, options))
    ):
        _take_header(table)
    if titles and not table.has_header:
        raise ValueError(
            f"{table.source}, {unit} {titles[0]} has one cell, but the rows below have "
            f"{len(table.columns)}, and no header follows. Complete or remove it."
        )
    if titles:
        table.notes.append(
            f"Skipped {len(titles)} {unit}(s) above the header, which is {unit} {start}."
        )
    return table


def _cells(line: str, separator: str) -> list[str]:
    return [cell for cell in line.split(separator) if cell.strip(' "')]


def _known_names(options: ReadOptions) -> tuple[set[str], set[str]]:
    """Return the keys of label columns and of text columns."""

    def keys(flags: Iterable[str | None]) -> set[str]:
        return {names.key(name) for name in flags if name and not name.isdecimal()}

    texts = {*names.TEXTS, *itertools.chain(*names.PAIRS)}
    return {*names.LABELS} | keys([options.label]), texts | keys(options.text)


def names_both(cells: Iterable[str], options: ReadOptions) -> bool:
    labels, texts = _known_names(options)
    keys = {names.key(cell) for cell in cells if cell and len(cell) < _LONGEST_NAME}
    return bool(len(keys) > 1 and keys & labels and keys & texts)


def _named_header(text: str, options: ReadOptions) -> tuple[int, str] | None:
    """Find a line that names both a label column and a text column."""
    filled = ((index, line) for index, line in enumerate(lines_of(text)) if line.strip(" \t,;|"))
    for index, line in itertools.islice(filled, _TITLE_LINES):
        for separator in options.separator or SEPARATORS:
            if names_both(_cells(line, separator), options):
                return index, separator
    return None


def _steadiest_separator(source: str, text: str, quoting: str | None) -> str:
    """Return the separator that cuts most of the first rows into the same number of cells."""
    sample = list(itertools.islice(lines_of(text), _SAMPLE_LINES))

    def steadiness(separator: str) -> float:
        reader = csv.reader(sample, delimiter=separator, quotechar=_quote(quoting))
        quoted = [len(row) for row in reader if any(row)]
        plain = [line.count(separator) + 1 for line in sample if line.strip()]
        return max(
            (
                widths.count(width) / len(widths)
                for widths in (quoted, plain)
                for width in set(widths) - {1}
            ),
            default=0,
        )

    best = max(SEPARATORS, key=steadiness)
    if steadiness(best) < 0.6:
        raise ValueError(
            f"{source} is not a table: no tab, comma, semicolon or pipe cuts its lines into equal "
            "numbers of cells. It needs a text column and a label column; see --separator. If "
            "each line is a label, a space and a text, pass --separator space."
            + _single_quote_advice(sample)
        )
    return best


def _quote(quoting: str | None) -> str:
    return "'" if quoting == "single" else '"'


def _single_quote_advice(texts: Iterable[str]) -> str:
    opens = any(re.search(r"(^|[\t,;|]) ?'", text) for text in texts)
    return " If ' is this file's quote, pass --quoting single." if opens else ""


def _first_row(text: str, separator: str) -> int:
    """Pass over titles, which fill one cell and leave no quote open."""
    for index, line in enumerate(itertools.islice(lines_of(text), _TITLE_LINES)):
        if len(_cells(line, separator)) > 1 or line.count('"') % 2:
            return index
    return 0


def _parse(source: str, text: str, start: int, separator: str, quoting: str | None) -> Table:
    def as_csv() -> Table:
        return _collect(source, _csv_records(source, text, start, separator, quoting), separator)

    def as_plain() -> Table:
        numbered = enumerate(itertools.islice(lines_of(text), start, None), start + 1)
        return _collect(source, ((n, line.split(separator)) for n, line in numbered), separator)

    if quoting == "none":
        return as_plain()
    if quoting or separator != "\t":
        return as_csv()
    # Tab-separated files come both ways. If every line is a whole row, quotes are syntax only
    # where all of them stand as a CSV writer would put them. In GLUE's files they do not.
    try:
        plain = as_plain()
    except _RowError as plain_error:
        try:
            return as_csv()
        except _RowError as csv_error:  # the reading that got further is the intended one
            raise max(plain_error, csv_error, key=lambda error: error.line) from None
    with_quotes = [cell for row in plain.rows for cell in row if '"' in cell]
    if with_quotes and all(map(_QUOTED.fullmatch, with_quotes)):
        for row in plain.rows:
            row[:] = (c.strip()[1:-1].replace('""', '"') if '"' in c else c for c in row)
    return plain


def _csv_records(
    source: str, text: str, start: int, separator: str, quoting: str | None
) -> Records:
    def fed() -> Iterator[str]:
        for number, content in enumerate(itertools.islice(lines_of(text), start, None), start + 1):
            if number - line > _MOST_LINES_IN_A_ROW:
                raise csv.Error(f"a row may span at most {_MOST_LINES_IN_A_ROW:,} lines")
            yield f"{content}\n"

    reader = csv.reader(
        fed(), delimiter=separator, quotechar=_quote(quoting), skipinitialspace=True, strict=True
    )
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _RowError(
            source,
            line,
            f"opens a quote that does not close at the end of a cell ({error}). Mend it, or pass "
            "--quoting none if quotes are plain text in this file.",
        ) from None


def _collect(source: str, records: Records, separator: str) -> Table:
    rows, positions, width = list[list[str]](), list[int](), 0
    for line, cells in records:
        if not "".join(cells).strip():
            continue
        # Spreadsheets leave separators after the last column.
        width = width or max(number for number, cell in enumerate(cells, 1) if cell.strip())
        if len(cells) < width or "".join(cells[width:]).strip():
            raise _RowError(
                source,
                line,
                f"has {len(cells)} cell(s), but line {positions[0]} has {width}. A text that holds "
                f"a {SEPARATORS.get(separator, 'separator')} or a line break needs quotes."
                + _single_quote_advice([*cells, *rows[0]]),
            )
        del cells[width:]
        rows.append(cells)
        positions.append(line)
    columns = [str(number) for number in range(1, width + 1)]
    return Table(source, columns, rows, positions, has_header=False, separator=separator)


def _starts_with_header(table: Table, options: ReadOptions) -> bool:
    """Tell a header from data: the label of a first row of data comes again below."""
    first = [cell.strip().casefold() for cell in table.rows[0]] if table.rows else []
    recurs = [
        bool(cell) and any(row[column].strip().casefold() == cell for row in table.rows[1:])
        for column, cell in enumerate(first)
    ]
    known = set.union(*_known_names(options))
    if any(
        names.key(cell) in known and not again for cell, again in zip(first, recurs, strict=True)
    ):
        return True
    if first != [str(number) for number in range(len(first))]:  # as pandas names columns
        if any(recurs):
            return False
        if any(len(cell.split()) > 3 or cell.isdecimal() for cell in first):
            raise ValueError(
                f"{table.where(0)} may be a header or a row: {shown(table.rows[0])}. "
                "Pass --header or --no-header."
            )
    table.notes.append("Took the first row for a header. If it is data, pass --no-header.")
    return True


def _take_header(table: Table) -> None:
    def spelled(row: list[str]) -> list[str]:
        return [cell.strip("\ufeff \t\xa0").casefold() for cell in row]

    if not table.rows:
        return
    header = spelled(table.rows[0])
    repeats = {index for index, row in enumerate(table.rows) if spelled(row) == header}
    table.columns, table.has_header = [cell.strip() for cell in table.rows[0]], True
    if len(repeats) > 1:
        table.notes.append(f"Skipped the header {len(repeats) - 1} more time(s) among the rows.")
    table.rows = [row for index, row in enumerate(table.rows) if index not in repeats]
    table.positions = [line for index, line in enumerate(table.positions) if index not in repeats]


def check_no_row_swallowed(table: Table, label: int) -> None:
    """Refuse a cell whose lines look like rows: two stray quotes make valid CSV of them."""
    if table.separator is None:
        return
    labels = {row[label].strip() for row in table.rows}
    width = len(table.columns)
    for index, row in enumerate(table.rows):
        for column, cell in enumerate(row):
            if "\n" not in cell:
                continue
            lines = [line.split(table.separator) for line in cell.split("\n")]
            if label > column:
                found = [
                    cells[label - width] for cells in lines[:-1] if len(cells) >= width - column
                ]
            else:
                found = [cells[label] for cells in lines[1:] if len(cells) > column]
            if labels.intersection(map(str.strip, found)):
                raise ValueError(
                    f"{table.where(index)} opens a quote that takes in what looks like further "
                    "rows. Pass --quoting none if they are rows, or --quoting csv if they are text."
                )
