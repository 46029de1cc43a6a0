"""The attacks by name, and their settings. Importing this does not import TextAttack."""

import dataclasses
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class AttackKind:
    title: str
    needs: tuple[str, ...]  # fields of ResourcePaths
    stands_in_for: str | None = None
    twin_of: str | None = None  # the same attack, but guided by probabilities


ATTACKS = {
    "textfooler": AttackKind("TextFooler", ("vectors", "use")),
    "bert-attack": AttackKind("BERT-Attack", ("masked_lm", "use")),
    "textbugger": AttackKind("TextBugger", ("vectors", "use")),
    "wordnet-swap": AttackKind("WordNet-Swap", ("wordnet", "encoder"), "textfooler"),
    "mlm-swap": AttackKind("MLM-Swap", ("masked_lm", "encoder"), "bert-attack"),
    "char-edit": AttackKind("Char-Edit", ("wordnet", "encoder"), "textbugger"),
}
SUBSTITUTES = {kind.stands_in_for: name for name, kind in ATTACKS.items() if kind.stands_in_for}
MARGIN_TWINS = {name: f"{name}-margin" for name in ATTACKS}
ATTACKS |= {
    twin: dataclasses.replace(ATTACKS[name], title=f"{ATTACKS[name].title} by margin", twin_of=name)
    for name, twin in MARGIN_TWINS.items()
}
USE_VERSIONS = (3, 4)


@dataclasses.dataclass(frozen=True)
class ResourcePaths:
    """None stands for the usual place."""

    vectors: Path | None = None
    use: Path | None = None
    use_version: int = 3
    wordnet: Path | None = None
    nltk_data: Path | None = None
    masked_lm: str = "google-bert/bert-base-uncased"
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass(frozen=True)
class AttackSettings:
    attack: str
    seed: int = 0
    query_budget: int | None = None
    candidates: int = 8  # of the masked language model
    subword_limit: int = 1000
    max_changed: float | None = None  # a share of the words
    min_similarity: float | None = None
    shuffle: bool = True

    @property
    def needs(self) -> tuple[str, ...]:
        return ATTACKS[self.attack].needs + (("encoder",) if self.min_similarity else ())

    def applicable(self, paths: ResourcePaths) -> dict[str, Any]:
        """Return all that decides the outcomes, under the names of its flags."""
        settings = dataclasses.asdict(self)
        if "masked_lm" not in self.needs:
            del settings["candidates"], settings["subword_limit"]
        settings |= {name: str(getattr(paths, name) or "default") for name in self.needs}
        if settings.get("use") == "default" and paths.use_version != ResourcePaths.use_version:
            settings["use"] = f"version {paths.use_version}"
        return settings
