"""Chooses the text and label columns: by flag, by name, or by what they hold."""

from floodingx_ext.data import _names as names
from floodingx_ext.data._table import ReadOptions, Table, shown

_SAMPLE_ROWS = 2000


def choose_columns(table: Table, options: ReadOptions) -> tuple[list[int], int]:
    """Return the indices of the one or two text columns, and that of the label."""
    texts = [_find(table, name, "--text") for name in options.text]
    label = _find(table, options.label, "--label") if options.label else _guess_label(table, texts)
    texts = texts or _guess_texts(table, label)
    if len({*texts, label}) <= len(texts):
        raise ValueError(f"{table.source}: --text and --label name the same column twice.")
    return texts, label


def _listing(table: Table, columns: list[int] | None = None) -> str:
    chosen = range(len(table.columns)) if columns is None else columns
    listed = ", ".join(shown(table.columns[column]) for column in chosen[:20])
    return listed + (", ..." if len(chosen) > 20 else "")


def _named(table: Table, *keys: str) -> list[int]:
    return [index for index, name in enumerate(table.columns) if names.key(name) in keys]


def _find(table: Table, name: str, flag: str) -> int:
    exact = [index for index, column in enumerate(table.columns) if column == name]
    found = exact or _named(table, names.key(name))
    if len(found) > 1:
        raise ValueError(
            f"{table.source} has {len(found)} columns named {shown(name)}. Give {flag} the number "
            f"of one: {' or '.join(str(index + 1) for index in found)}."
        )
    if found:
        return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return int(name) - 1
    raise ValueError(
        f"{table.source} has no column {shown(name)}, which {flag} names. "
        f"Its columns are {_listing(table)}."
    )


def _sample(table: Table, column: int) -> list[str]:
    stride = len(table.rows) // _SAMPLE_ROWS + 1  # spread out, since files come sorted by label
    cells = (row[column] for row in table.rows[::stride])
    return [text for cell in cells if cell is not None and (text := str(cell).strip())]


def _is_prose(values: list[str]) -> bool:
    wordy = sum(" " in value or len(value) > 40 or not value.isascii() for value in values)
    lettered = sum(any(map(str.isalpha, value)) for value in values)
    return 2 * min(wordy, lettered) > len(values) and 2 * len(set(values)) > len(values)


def _is_categorical(values: list[str]) -> bool:
    return 0 < 2 * len({value.casefold() for value in values}) <= len(values)


def _unclear(table: Table, role: str, flag: str, candidates: list[int]) -> ValueError:
    cause = (
        f"has several columns that could be the {role}: {_listing(table, candidates)}"
        if candidates
        else f"has no column that is clearly the {role}. Its columns are {_listing(table)}"
    )
    return ValueError(f"{table.source} {cause}. Name it with {flag}.")


def _guess_label(table: Table, texts: list[int]) -> int:
    found = _named(table, "label", "labels", "goldlabel") or _named(table, *names.LABELS)
    found = [column for column in found if column not in texts]
    if not found:
        taken = texts or _named(table, *names.TEXTS)
        others = [c for c in range(len(table.columns)) if c not in taken and _sample(table, c)]
        # Beside other columns, a lone "split" or "language" must not pass for the label.
        plain = [column for column in others if not _is_prose(_sample(table, column))]
        found = [column for column in plain if _is_categorical(_sample(table, column))]
        if table.has_header and len(plain) > 1:
            raise _unclear(table, "label", "--label", found if len(found) > 1 else [])
        if not table.has_header and len(plain) == 1:
            found = plain
    if len(found) != 1:
        raise _unclear(table, "label", "--label", found)
    return found[0]


def _guess_texts(table: Table, label: int) -> list[int]:
    pairs = [[*_named(table, first), *_named(table, second)] for first, second in names.PAIRS]
    pairs = [
        pair
        for pair, keys in zip(pairs, names.PAIRS, strict=True)
        if [names.key(table.columns[column]) for column in pair] == list(keys) and label not in pair
    ]
    singles = [column for column in _named(table, *names.TEXTS) if column != label]
    if len(pairs) == 1 and set(singles) <= set(pairs[0]):
        return pairs[0]
    found = sorted({*singles, *(column for pair in pairs for column in pair)})
    if not found:
        others = [c for c in range(len(table.columns)) if c != label and _sample(table, c)]
        found = [column for column in others if _is_prose(_sample(table, column))]
        if len(found) == len(others) == 2 and not table.has_header:
            return found
        if len(table.columns) == 2 and not table.has_header:
            found = others
    if len(found) != 1:
        raise _unclear(table, "text", "--text (two names for a pair)", found)
    return found
