"""Synonyms from WordNet's database files, as Princeton, Debian and NLTK ship them."""

from collections.abc import Callable, Iterator

from nltk.corpus.reader.wordnet import WordNetCorpusReader

# NLTK's own reader also wants files that only its copy has.
_PARTS = {"noun": "n", "verb": "v", "adj": "a", "adv": "r"}


class WordNet:
    def __init__(self, read: Callable[[str], str]):
        def entries(name: str) -> dict[str, str]:
            lines = (line.partition(" ") for line in read(name).splitlines())
            return {key: rest for key, _, rest in lines if key}  # the licence's lines are indented

        self._parts = [
            (code, entries(f"index.{part}"), entries(f"data.{part}"), entries(f"{part}.exc"))
            for part, code in _PARTS.items()
        ]

    def synonyms(self, word: str) -> list[str]:
        """Return one-word synonyms: nouns, verbs, adjectives, adverbs, commonest senses first."""
        found = dict.fromkeys(self._lemmas(word.lower()))
        return [lemma for lemma in found if lemma.lower() != word.lower() and "_" not in lemma]

    def _lemmas(self, word: str) -> Iterator[str]:
        for code, index, synsets, irregular in self._parts:
            endings = WordNetCorpusReader.MORPHOLOGICAL_SUBSTITUTIONS[code]
            regular = [word.removesuffix(old) + new for old, new in endings if word.endswith(old)]
            for form in [word, *(irregular.get(word, "").split() or regular)]:
                if entry := index.get(form, "").split():
                    for offset in entry[-int(entry[1]) :]:
                        _, _, count, *fields = synsets[offset].split()
                        for lemma in fields[: 2 * int(count, 16) : 2]:
                            yield lemma.partition("(")[0]  # adjectives carry marks such as (p)
