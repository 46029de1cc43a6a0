"""From a file to its bytes, its text and its lines."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from floodingx_ext.data import _table
from floodingx_ext.data._table import check_size

COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_BYTES_AT_ONCE = _CHARACTERS_AT_ONCE = 1 << 20

# Only to name a file that cannot be read: how it begins, what it is, and the way on.
_OTHER_KINDS = {
    rb"PK\x03\x04": "a zip archive, or an office file. Unpack it, or save it as .xlsx or .csv",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file, such as .xls. Save it as .xlsx or .csv",
    rb"\x1f\x8b": "compressed with gzip. End its name in .gz",
    rb"BZh\d1AY": "compressed with bzip2. End its name in .bz2",
    rb"\xfd7zXZ": "compressed with xz. End its name in .xz",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": "an archive. Unpack it",
    rb"PAR1\x15": "a Parquet file. End its name in .parquet",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow or Feather file. Save it as Parquet",
    rb"SQLite format 3\0": "an SQLite database. Export the table as CSV",
    rb"%PDF-": "a PDF. Export the table as CSV",
    rb"\x80[\x02-\x05]": "a Python pickle. Save the table as Parquet or CSV",
    rb"\x89HDF|\x93NUMPY": "an HDF5 or NumPy file. Save the table as Parquet or CSV",
    rb"(?i:<\?xml |<!doctype html|<html[ >])": "XML or HTML. Export the table as CSV",
    rb"(?:%[^\n]*\n|\s)*(?i:@relation\s)": "an ARFF file. Export the table as CSV",
}


def read_bytes(path: Path) -> tuple[bytes, str]:
    """Return the unpacked content, and the suffix that tells its format."""
    check_size(path, path.stat().st_size)
    if path.suffix.lower() not in COMPRESSIONS:
        return path.read_bytes(), path.suffix.lower()
    content = io.BytesIO()
    for chunk in _unpacked(path):
        content.write(chunk)
        _check_unpacked(path, content.tell())
    return content.getvalue(), Path(path.stem).suffix.lower()


def check_unpacked_size(folder: Path, paths: list[Path]) -> None:
    """Refuse files that together pass the limit, before any of them is kept in memory."""
    check_size(folder, sum(path.stat().st_size for path in paths))
    size = 0
    for path in paths:
        is_packed = path.suffix.lower() in COMPRESSIONS
        for more in map(len, _unpacked(path)) if is_packed else [path.stat().st_size]:
            size += more
            _check_unpacked(folder, size)


def _unpacked(path: Path) -> Iterator[bytes]:
    try:
        with COMPRESSIONS[path.suffix.lower()](path) as file:
            while chunk := file.read(_BYTES_AT_ONCE):
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path} cannot be unpacked: {error}.") from None


def _check_unpacked(source: Path, size: int) -> None:
    if size > _table.MAX_BYTES:
        raise ValueError(
            f"{source} unpacks to more than the limit of {_table.MAX_BYTES / 1e9:g} GB. Use a "
            "sample of its rows."
        )


def decode(path: Path, content: bytes, encoding: str | None) -> str:
    """Return the text, with every kind of line end as a line feed."""
    for start, kind in _OTHER_KINDS.items():
        if re.match(start, content[:4096], re.DOTALL):
            raise ValueError(f"{path} is {kind}.")
    if encoding is None and re.match(rb"\xff\xfe|\xfe\xff|.?\0", content):
        raise ValueError(f"{path} is UTF-16 or UTF-32 text, or binary. Try --encoding utf-16.")
    try:
        return _with_line_feeds(content.decode(encoding or "utf-8")).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"--encoding is {encoding!r}, which is no text encoding.") from None
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(encoding or "utf-8", errors="replace")
        line = _with_line_feeds(before).count("\n") + 1
        raise ValueError(
            f"{path}, line {line} is not {encoding or 'UTF-8'} text. Name its encoding with "
            "--encoding, such as cp1252 or latin-1, or save it as UTF-8."
        ) from None


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Lines:
    """A text's lines, without a list of them all. ``splitlines`` would also cut at U+2028."""

    def __init__(self, text: str):
        self._text = text

    def __iter__(self) -> Iterator[str]:
        start = 0
        while (end := self._text.find("\n", start + _CHARACTERS_AT_ONCE)) >= 0:
            yield from self._text[start:end].split("\n")
            start = end + 1
        yield from self._text[start:].split("\n")
