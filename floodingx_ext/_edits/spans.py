"""Finds the words that may be edited: no names, numbers, negations, markup or contractions."""

import functools
import re
import unicodedata
from typing import NamedTuple

from floodingx_ext._edits.english import NEGATIONS, NUMBERS, lexicon

_LONGEST = 40  # anything longer is a code, whose typos would cost the square of its length
# Thai, Lao, Tibetan, Myanmar, Khmer, Japanese and Chinese do not show where a word ends.
_UNSPACED = (
    r"\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff66-\uff9f"
    r"\U00020000-\U0003ffff"
)
APOSTROPHE = r"['`\u00b4\u2018\u2019\u02bc]"
_MARKUP = r"""
      </?[A-Za-z!?][^<>]*>
    | &lt;/?[A-Za-z](?:(?!&[lg]t;).)*&gt;
    | &\#?\w+; | \b(?:quot|amp|nbsp); | \#\w+(?:;s\b)?
    | (?<![^\s<>])[^\s<>]*(?:@|://|www\.|\w\.\w+/)[^\s<>]*   # addresses and handles
    | \[/?\w+\] | \{\w+\} | :\w+: | -[lr][rsc]b-            # placeholders, and Treebank's brackets
"""
_SENTENCE_END = re.compile(r"[.!?\n\u2026]|<(?:br|/?p)\b")
_TITLES = frozenset({"Mr", "Mrs", "Ms", "Dr", "St", "Prof"})


class Edit(NamedTuple):
    """Puts ``replacement`` in place of ``text[start:end]``."""

    start: int
    end: int
    replacement: str

    def apply(self, text: str) -> str:
        return text[: self.start] + self.replacement + text[self.end :]


def words(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each word that may be edited.

    >>> words("Sadly, Ann didn't see <b>two</b> films")
    [(0, 5), (18, 21), (33, 38)]
    """
    tokens = [token for token in _pattern().finditer(text) if token["word"]]
    spans = []
    for index, token in enumerate(tokens):
        word = token["word"]
        if _is_plain(word) and (word == word.lower() or not _is_name(text, tokens, index)):
            spans.append(token.span())
    return spans


def letters(word: str) -> list[str]:
    """Split ``word`` into letters, each with its combining marks."""
    return re.findall(f".[{_marks()}]*", word)


@functools.cache
def _marks() -> str:
    """The combining marks and joiners, which ``\\w`` leaves out, as ranges for a pattern."""
    kinds = "".join(unicodedata.category(chr(code))[0] for code in range(0x1F000))
    runs = (f"{chr(run.start())}-{chr(run.end() - 1)}" for run in re.finditer("M+", kinds))
    return "".join(runs) + "\u00ad\u200c\u200d"


@functools.cache
def _pattern() -> re.Pattern[str]:
    run = rf"(?:[^\W{_UNSPACED}][{_marks()}]*)+"
    # Treebank's style splits a contraction: "does n't", "we 're".
    clitic = rf"[ ](?:n{APOSTROPHE}t|{APOSTROPHE}[ ]?(?:s|t|d|m|re|ve|ll))\b"
    word = rf"{run}(?:(?:{APOSTROPHE}|[.&*]){run})*(?i:{clitic})?"
    return re.compile(rf"{_MARKUP} | (?P<word>{word})", re.VERBOSE)


@functools.lru_cache(maxsize=1 << 16)
def _is_plain(word: str) -> bool:
    lower = unicodedata.normalize("NFC", word.lower())
    return (
        len(word) <= _LONGEST
        and all(letter[0].isalpha() for letter in letters(word))
        and not re.search(APOSTROPHE, word)  # one of them counts as a letter
        and not any(lower in kept for kept in (NEGATIONS, NUMBERS, lexicon().names))
    )


def _is_name(text: str, tokens: list[re.Match[str]], index: int) -> bool:
    """Capitals mark a name, unless an English word is shouted or opens a sentence."""
    token, word = tokens[index], tokens[index]["word"]
    if word.lower() not in lexicon().known or word in _TITLES:
        return True
    if word.isupper() and len(word) > 1:
        return len(word) < 4  # US, WHO
    if index:
        before = tokens[index - 1]
        initial = before["word"] in _TITLES or re.fullmatch("[A-Z]", before["word"])
        if initial or not _SENTENCE_END.search(text, before.end(), token.start()):
            return True
    # "Bill Murray" opens a sentence with a name, but "The Queen" and "Now I" do not.
    pair = len(word) > 3 and re.match(" [A-Z][a-z]", text[token.end() : token.end() + 3])
    return bool(pair) or not word.istitle()
