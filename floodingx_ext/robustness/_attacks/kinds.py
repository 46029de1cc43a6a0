"""The attacks by name, and their settings. Importing this does not import TextAttack."""

import dataclasses
from pathlib import Path
from typing import Any

from floodingx_ext._edits import EDIT_KINDS
from floodingx_ext._options import FOLDER, NAME, ON_OR_OFF, SHARE, one_of, option, whole
from floodingx_ext.finetune._train import WordNetPaths


@dataclasses.dataclass(frozen=True)
class AttackKind:
    title: str
    family: str  # what it puts in a word's place
    needs: tuple[str, ...]  # fields of ResourcePaths
    stands_in_for: str | None = None
    twin_of: str | None = None  # the same attack, but guided by probabilities
    edits: tuple[str, ...] = ()  # the values of --edit-kind that train on edits like its own


_TYPOS, _SYNONYMS = ("typos", "both"), ("synonyms", "both")

ATTACKS = {
    "textfooler": AttackKind("TextFooler", "synonyms", ("vectors", "use"), edits=_SYNONYMS),
    "bert-attack": AttackKind("BERT-Attack", "other words", ("masked_lm", "use")),
    "textbugger": AttackKind("TextBugger", "typos", ("vectors", "use"), edits=EDIT_KINDS),
    "wordnet-swap": AttackKind(
        "WordNet-Swap", "synonyms", ("wordnet", "encoder"), "textfooler", edits=_SYNONYMS
    ),
    "mlm-swap": AttackKind("MLM-Swap", "other words", ("masked_lm", "encoder"), "bert-attack"),
    "char-edit": AttackKind(
        "Char-Edit", "typos", ("wordnet", "encoder"), "textbugger", edits=EDIT_KINDS
    ),
}
SUBSTITUTES = {kind.stands_in_for: name for name, kind in ATTACKS.items() if kind.stands_in_for}
MARGIN_TWINS = {name: f"{name}-margin" for name in ATTACKS}
ATTACKS |= {
    twin: dataclasses.replace(ATTACKS[name], title=f"{ATTACKS[name].title} by margin", twin_of=name)
    for name, twin in MARGIN_TWINS.items()
}
# These try every edit of a set, and do not search.
EXACT = {
    "one-typo": AttackKind("One-Typo", "typos", (), edits=_TYPOS),
    "one-synonym": AttackKind("One-Synonym", "synonyms", ("wordnet",), edits=_SYNONYMS),
}
ATTACKS = EXACT | ATTACKS


@dataclasses.dataclass(frozen=True)
class ResourcePaths(WordNetPaths):
    vectors: Path | None = option(
        FOLDER, help="The folder of the counter-fitted word vectors, usually named paragramcf."
    )
    use: Path | None = option(FOLDER, help="The folder of the Universal Sentence Encoder.")
    use_version: int = option(
        one_of((3, 4)), 3, help="The version of that encoder to download if --use is not given."
    )
    masked_lm: str = option(
        NAME, "google-bert/bert-base-uncased", help="The model that proposes replacement words."
    )
    encoder: str = option(
        NAME,
        "sentence-transformers/all-MiniLM-L6-v2",
        help="The model with which the substitute attacks judge whether two texts are similar.",
    )


@dataclasses.dataclass(frozen=True)
class AttackSettings:
    attack: str
    seed: int = option(
        whole(0), 0, help="Random seed for the sample of examples and for random edits."
    )
    query_budget: int | None = option(
        whole(2),
        help="Give up on an example after the model has scored N texts (default: no limit).",
    )
    candidates: int = option(
        whole(1),
        8,
        help="Number of the masked language model's replacements for each word; the paper used 48.",
    )
    subword_limit: int = option(
        whole(1),
        1000,
        help="For a word of several word pieces, try at most N combinations of replacements.",
    )
    max_changed: float | None = option(
        SHARE,
        help="Let an attack change at most this share of a text's words, but always one word.",
    )
    min_similarity: float | None = option(
        SHARE._replace(placeholder="COSINE"),
        help="The least cosine, under --encoder, between an edited text and its original.",
    )
    shuffle: bool = option(
        ON_OR_OFF, True, help="Whether to attack a random sample of the rows, instead of the first."
    )

    @property
    def needs(self) -> tuple[str, ...]:
        is_limited = self.min_similarity and self.attack not in EXACT
        return ATTACKS[self.attack].needs + (("encoder",) if is_limited else ())

    def applicable(self, paths: ResourcePaths) -> dict[str, Any]:
        """Return all that decides the outcomes, under the names of its flags."""
        settings = dataclasses.asdict(self)
        if self.attack in EXACT:  # the limits are for searches
            return {name: settings[name] for name in ("attack", "seed", "shuffle")}
        if "masked_lm" not in self.needs:
            del settings["candidates"], settings["subword_limit"]
        settings |= {name: str(getattr(paths, name) or "default") for name in self.needs}
        if settings.get("use") == "default" and paths.use_version != ResourcePaths.use_version:
            settings["use"] = f"version {paths.use_version}"
        return settings
