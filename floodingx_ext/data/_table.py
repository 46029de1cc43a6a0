"""What every file format is read into, and how the user steers the reading."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

MAX_BYTES = 10**9


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What is None or empty is worked out from the file."""

    text: tuple[str, ...] = ()
    label: str | None = None
    separator: str | None = None
    quoting: Literal["csv", "none"] | None = None
    header: bool | None = None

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
    positions: list[int] | range  # where each row starts, counted from 1
    unit: str = "line"
    has_header: bool = True
    separator: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.positions[row]}"


def check_size(source: object, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{source} holds {size / 1e9:.2f} GB, but the limit is {MAX_BYTES / 1e9:g} GB. "
            "Use a sample of its rows."
        )


def shown(value: object) -> str:
    """Quote a user's value for a message: short, and with no live control characters."""
    text = repr(value)
    return text if len(text) <= 50 else f"{text[:46]}...{text[0]}"
