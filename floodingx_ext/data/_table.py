"""What every file format is read into, and how the user steers the reading."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

MAX_BYTES = 10**9


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What is None or empty is worked out from the file."""

    text: tuple[str, ...] = ()
    label: str | None = None
    separator: str | None = None
    quoting: Literal["csv", "single", "none"] | None = None
    header: bool | None = None
    encoding: str | None = None  # UTF-8
    part: str | None = None  # a workbook's sheet, or a JSON object's key
    drop_blank: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ReadOptions":
        """Take from ``given`` the options that are fields of this class."""
        if len(text := tuple(given.get("text", ()))) > 2:
            raise ValueError(f"--text names {len(text)} columns, but a row has one text or two.")
        own = {f.name: given[f.name] for f in dataclasses.fields(cls) if f.name in given}
        return dataclasses.replace(cls(**own), text=text)


@dataclasses.dataclass
class Table:
    source: str
    columns: list[str]  # "1", "2" and so on where the file has no header
    rows: list[list[Any]]
    positions: Sequence[int]  # where each row starts, counted from 1
    unit: str = "line"
    has_header: bool = True
    separator: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    class_names: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)  # by column
    files: Sequence[str] = ()  # if each row is a file

    def where(self, row: int) -> str:
        return f"{self.source}, {self.listed([row])}"

    def listed(self, rows: Sequence[int], most: int = 5) -> str:
        places = [self.files[row] if self.files else self.positions[row] for row in rows[:most]]
        more = f" and {len(rows) - most:,} more" if len(rows) > most else ""
        return f"{self.unit}{'s' * (len(rows) > 1)} {', '.join(map(str, places))}{more}"


def check_size(source: object, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{source} holds {size / 1e9:.2f} GB, but the limit is {MAX_BYTES / 1e9:g} GB. "
            "Use a sample of its rows."
        )


def chosen_part(source: str, names: Sequence[str], options: ReadOptions, kind: str) -> str:
    wanted = options.part
    found = [name for name in names if wanted is None or name.casefold() == wanted.casefold()]
    if wanted not in found and len(found) != 1:
        cause = f"has no {kind} {shown(wanted)} with rows" if wanted else f"has several {kind}s"
        raise ValueError(
            f"{source} {cause}. Choose with --part: {', '.join(map(shown, names[:20]))}."
        )
    return wanted if wanted in found else found[0]


def shown(value: object) -> str:
    """Quote a user's value for a message: short, and with no live control characters."""
    text = repr(value[:100] if isinstance(value, str) else value)
    return text if len(text) <= 50 else f"{text[:46]}...{text[0]}"
