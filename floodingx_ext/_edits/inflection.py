"""Puts an English word into the inflection of another."""

import re

from floodingx_ext._edits.english import lexicon
from floodingx_ext._edits.wordnet import Part


def ending_of(word: str, base: str, part: str) -> str:
    """Return the regular ending that stands for the inflection: "ed" for "threw" and "throw"."""
    if word == base:
        return ""
    if part == "noun":
        return "s"
    if part == "verb":
        return "ing" if word.endswith("ing") else "s" if word.endswith("s") else "ed"
    return "est" if word.endswith("st") else "er"


def inflect(base: str, ending: str, name: str, part: Part) -> str | None:
    """Return the one form of ``base`` for ``ending``, or None if there are none or several."""
    if not ending:
        return base
    irregular = [
        f for f in part.irregular_forms.get(base, []) if ending_of(f, base, name) == ending
    ]
    forms = lexicon().known.intersection([*irregular, _regular(base, ending, name)])
    if len(forms) != 1:
        return None
    (form,) = forms
    # "Made" serves as past tense and as participle, but "came" does not, and either may be needed.
    return None if ending == "ed" and not form.endswith(("d", "t", "de")) else form


def _regular(base: str, ending: str, part: str) -> str:
    if ending != "ing" and re.search("[^aeiou]y$", base):
        return base[:-1] + ("ies" if ending == "s" else "i" + ending)
    if ending != "s":
        return re.sub("(?<![eoy])e$" if ending == "ing" else "e$", "", base) + ending
    if part == "noun" and base.endswith("man") and base != "human":
        return base[:-2] + "en"
    hisses = base.endswith(("s", "x", "z", "ch", "sh")) or (part == "verb" and base.endswith("o"))
    return base + ("es" if hisses else "s")
