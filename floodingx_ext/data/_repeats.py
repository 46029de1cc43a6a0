"""Rows whose texts are equal up to case, white space and Unicode form, or lie in one another."""

import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Set

from floodingx_ext.data._examples import Examples

KEY_BYTES = 8
_MOST_CANDIDATES, _LEAST_WORDS = 200, 6
_ZERO_WIDTH_SPACE = re.compile("[\u200b\u2060\ufeff]")


def text_key(texts: tuple[str, ...]) -> bytes:
    """Return the short hash that equal rows share. Runs store it, so it must never change.

    >>> text_key(("A  fine film",)) == text_key(("a fine film",)) != text_key(("a fine", "film"))
    True
    """
    joined = "\n".join(" ".join(_folded(text).split()) for text in texts)
    return hashlib.blake2b(joined.encode(errors="surrogatepass"), digest_size=KEY_BYTES).digest()


def _folded(text: str) -> str:
    # Each of the two steps can undo the other, so Unicode's caseless match repeats them.
    once = unicodedata.normalize("NFKD", _ZERO_WIDTH_SPACE.sub("", text)).casefold()
    return unicodedata.normalize("NFKD", once)


def one_row_per_text(examples: Examples) -> dict[bytes, int]:
    """Return, by key, each text's first row that has the label which most of its rows have."""
    groups = defaultdict(list)
    for row, texts in enumerate(examples.texts):
        groups[text_key(texts)].append(row)

    def representative(rows: list[int]) -> int:
        votes = Counter(examples.labels[row] for row in rows)
        return max(rows, key=lambda row: votes[examples.labels[row]])

    return {key: representative(rows) if rows[1:] else rows[0] for key, rows in groups.items()}


def containers_of(examples: Examples) -> list[list[int]]:
    """Return for each row those that contain its words and more, as SST-2's sentences do.

    A few words recur in any file, so they count only where many rows are such phrases.
    """
    texts = [f" {' '.join(_folded(' '.join(row)).split())} " for row in examples.texts]
    rows_with = defaultdict(list)
    for row in sorted(range(len(texts)), key=lambda row: -len(texts[row])):
        for piece in _pieces(texts[row]):
            rows_with[piece].append(row)
    containers = []
    for text in texts:
        candidates = min((rows_with[piece] for piece in _pieces(text)), key=len, default=[])
        longer = (row for row in candidates[:_MOST_CANDIDATES] if len(texts[row]) > len(text))
        containers.append([row for row in longer if text in texts[row]])
    if 2 * sum(map(bool, containers)) > len(texts):
        return containers
    pairs = zip(texts, containers, strict=True)
    return [own if len(text.split()) >= _LEAST_WORDS else [] for text, own in pairs]


def _pieces(text: str) -> dict[Hashable, None]:
    """Return its words and its pairs of words, in a fixed order."""
    return dict.fromkeys([*text.split(), *itertools.pairwise(text.split())])


def new_rows(examples: Examples, trained: Set[Hashable]) -> Examples:
    """Return each text once, unless it is trained on. None may be left."""
    distinct = one_row_per_text(examples)
    rows = sorted(row for key, row in distinct.items() if key not in trained)
    notes = list(examples.notes)
    if repeats := len(examples) - len(distinct):
        notes.append(f"Left out {repeats:,} row(s) that repeat another row's text.")
    if known := len(distinct) - len(rows):
        notes.append(f"Left out {known:,} row(s) that the model is trained on.")
    return dataclasses.replace(examples.take(rows), notes=notes)
