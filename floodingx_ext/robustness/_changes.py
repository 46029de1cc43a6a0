"""The words in which an adversarial text differs from its original."""

import difflib
import re
from collections.abc import Iterator


def passages(original: str, edited: str) -> Iterator[tuple[list[str], list[str]]]:
    old, new = original.split(), edited.split()
    for _, *bounds in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield old[slice(*bounds[:2])], new[slice(*bounds[2:])]


def changed_words(original: str, edited: str) -> int:
    """A word that is split in two counts once, and so does an insertion."""
    count = 0
    for old, new in passages(original, edited):
        if len(old) == len(new):
            count += sum(before != after for before, after in zip(old, new, strict=True))
        else:
            count += max(len(old), 1)
    return count


def changed_share(original: str, edited: str) -> float:
    return changed_words(original, edited) / len(original.split())


def marked_as_text(original: str, edited: str) -> str:
    """Control characters are replaced, since a terminal would act on them."""
    marked = " ".join(
        " ".join(old) if old == new else f"[{' '.join(old)} -> {' '.join(new)}]"
        for old, new in passages(original, edited)
    )
    return re.sub("[\x00-\x1f\x7f-\x9f]", "?", marked)
