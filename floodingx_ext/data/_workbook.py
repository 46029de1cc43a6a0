"""Excel workbooks. Only filled cells cost anything, however far a sheet's formatting reaches."""

import io
import warnings
import zipfile
from typing import Any

from floodingx_ext.data._separated import read_cells
from floodingx_ext.data._table import ReadOptions, Table, check_size, chosen_part

Cells = dict[int, dict[int, str]]  # by row and column


def read_workbook(source: str, content: bytes, options: ReadOptions) -> Table:
    import openpyxl

    try:
        size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist())
    except zipfile.BadZipFile:
        raise ValueError(
            f"{source} is not a whole .xlsx workbook: it is damaged, encrypted, or of another "
            "format. Save it again as .xlsx or .csv."
        ) from None
    check_size(f"{source}, unpacked,", size)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles, which are not read
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = {sheet.title: cells for sheet in book.worksheets if (cells := _filled(sheet))}
    except Exception as error:  # openpyxl and its XML parsers share no base class
        raise ValueError(f"{source} cannot be read as an Excel workbook: {error}") from None
    if not sheets:
        raise ValueError(f"{source} is empty.")
    # A sheet of notes has no row with two cells, so it cannot be the table.
    tables = [name for name, rows in sheets.items() if any(len(row) > 1 for row in rows.values())]
    names = tables if tables and options.part is None else list(sheets)
    rows = sheets[chosen_part(source, names, options, "sheet")]
    columns = sorted({column for row in rows.values() for column in row})
    # The file holds a repeated text once, and an empty cell not at all.
    size = sum(len(cell) for row in rows.values() for cell in row.values())
    check_size(f"{source}, unpacked,", size + 8 * len(rows) * len(columns))
    filled = [(number, [row.get(column, "") for column in columns]) for number, row in rows.items()]
    return read_cells(source, filled, options)


def _filled(sheet: Any) -> Cells:
    sheet.reset_dimensions()  # some programs state them wrongly
    # openpyxl pads each row up to its last formatted cell, which may be in column 16,384.
    # Should this private method move, the padded rows still serve.
    sheet._get_row = lambda cells, *_, **__: {cell["column"]: cell["value"] for cell in cells}
    rows = {}
    for number, row in enumerate(sheet.values, 1):
        values = row.items() if isinstance(row, dict) else enumerate(row, 1)
        if cells := {c: str(v) for c, v in values if v is not None and str(v).strip()}:
            rows[number] = cells
    return rows
