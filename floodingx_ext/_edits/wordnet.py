"""Finds and reads WordNet's database files, as Princeton, Debian and NLTK ship them."""

import hashlib
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

# For each part of speech, the regular endings, and what the base form has in their place.
_ENDINGS = {
    "noun": "s: ses:s ves:f xes:x zes:z ches:ch shes:sh men:man ies:y",
    "verb": "s: ies:y es:e es: ed:e ed: ing:e ing:",
    "adj": "er: est: er:e est:e",
    "adv": "",
}
_FILES = [name for part in _ENDINGS for name in (f"index.{part}", f"data.{part}", f"{part}.exc")]
_SYSTEM = Path("/usr")
GET_WORDNET = "Run: python -m nltk.downloader wordnet, or apt install wordnet-base."


class Sense(NamedTuple):
    lemmas: list[str]
    attributive: list[str]  # adjectives that stand only before a noun, as in "a howling success"
    pointers: list[tuple[str, str]]  # WordNet's symbol for a relation, and the other sense's key


class Part:
    """One part of speech."""

    def __init__(self, name: str, files: dict[str, str]):
        def entries(file: str) -> dict[str, str]:
            lines = (line.partition(" ") for line in files[file].splitlines())
            return {key: rest for key, _, rest in lines if key}  # the licence's lines are indented

        self._endings = [pair.split(":") for pair in _ENDINGS[name].split()]
        self._index, self._data = entries(f"index.{name}"), entries(f"data.{name}")
        self._irregular = entries(f"{name}.exc")
        self.irregular_forms: dict[str, list[str]] = {}
        for form, bases in self._irregular.items():
            for base in bases.split():
                self.irregular_forms.setdefault(base, []).append(form)

    def bases(self, word: str) -> list[str]:
        """Return the entries that ``word`` is, or is an inflection of."""
        regular = [word.removesuffix(old) + new for old, new in self._endings if word.endswith(old)]
        forms = [word, *(self._irregular.get(word, "").split() or regular)]
        return [form for form in dict.fromkeys(forms) if form in self._index]

    def keys(self, base: str) -> list[str]:
        """Return the keys of an entry's senses, commonest first."""
        entry = self._index.get(base, "").split()
        return entry[-int(entry[1]) :] if entry else []

    def attested(self, base: str) -> int:
        """Return how many of an entry's senses occur in WordNet's tagged corpus."""
        entry = self._index.get(base, "").split()
        return int(entry[-int(entry[1]) - 1]) if entry else 0

    def sense(self, key: str) -> Sense:
        _, _, count, *fields = self._data[key].partition("|")[0].split()
        end = 2 * int(count, 16)
        links = fields[end + 1 : end + 1 + 4 * int(fields[end])]
        lemmas = [lemma.partition("(")[0] for lemma in fields[:end:2]]  # adjectives carry "(p)"
        attributive = [lemma.removesuffix("(a)") for lemma in fields[:end:2] if "(a)" in lemma]
        return Sense(lemmas, attributive, list(zip(links[::4], links[1::4], strict=True)))


class WordNet:
    """``read`` gives a database file's text by its name. ``fingerprint`` tells editions apart."""

    def __init__(self, read: Callable[[str], str]):
        files = {name: read(name) for name in _FILES}
        self.fingerprint = hashlib.sha256("\0".join(files.values()).encode()).hexdigest()[:12]
        self.parts = {name: Part(name, files) for name in _ENDINGS}

    def synonyms(self, word: str) -> list[str]:
        """Return one-word synonyms: nouns, verbs, adjectives, adverbs, commonest senses first."""
        found = dict.fromkeys(self._lemmas(word.lower()))
        return [lemma for lemma in found if lemma.lower() != word.lower() and "_" not in lemma]

    def _lemmas(self, word: str) -> Iterator[str]:
        for part in self.parts.values():
            for base in part.bases(word):
                for key in part.keys(base):
                    yield from part.sense(key).lemmas


def find_wordnet(folder: Path | None = None, nltk_data: Path | None = None) -> WordNet:
    """Read WordNet from ``folder``, or else from where NLTK or Debian keeps it."""
    places = [Path(folder)] if folder else _usual_places(nltk_data)
    for place in places:
        if (place / "data.noun").is_file():
            return _read(place)
        if zipfile.is_zipfile(place):
            with zipfile.ZipFile(place) as archive:
                return _read(zipfile.Path(archive, "wordnet/"))
    where = folder or f"NLTK's data folders or in {places[-1]}"
    raise FileNotFoundError(f"WordNet's data.noun is not in {where}.")


def _read(place: Path | zipfile.Path) -> WordNet:
    if missing := [name for name in _FILES if not (place / name).is_file()]:
        raise FileNotFoundError(f"The WordNet in {place} lacks {', '.join(missing)}.")
    return WordNet(lambda name: (place / name).read_text(encoding="utf-8"))


def _usual_places(nltk_data: Path | None) -> list[Path]:
    prefixes = [Path(sys.prefix), _SYSTEM, _SYSTEM / "local"]
    roots = [nltk_data, *os.environ.get("NLTK_DATA", "").split(os.pathsep), "~/nltk_data"]
    roots += [Path(top, under, "nltk_data") for top in prefixes for under in ("", "share", "lib")]
    if sys.platform == "win32":
        roots += [Path(top, "nltk_data") for top in (os.environ.get("APPDATA", "C:/"), "C:/")]
    corpora = [Path(os.path.expanduser(root), "corpora") for root in roots if root]
    places = [folder / name for folder in corpora for name in ("wordnet", "wordnet.zip")]
    return [*places, _SYSTEM / "share" / "wordnet"]
