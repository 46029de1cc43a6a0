"""The attacks by name, and their settings. Importing this does not import TextAttack."""

import dataclasses
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class AttackKind:
    title: str
    needs: tuple[str, ...]  # fields of ResourcePaths
    stands_in_for: str | None = None


ATTACKS = {
    "textfooler": AttackKind("TextFooler", ("vectors", "use")),
    "bert-attack": AttackKind("BERT-Attack", ("masked_lm", "use")),
    "textbugger": AttackKind("TextBugger", ("vectors", "use")),
    "wordnet-swap": AttackKind("WordNet-Swap", ("wordnet", "encoder"), "textfooler"),
    "mlm-swap": AttackKind("MLM-Swap", ("masked_lm", "encoder"), "bert-attack"),
    "char-edit": AttackKind("Char-Edit", ("wordnet", "encoder"), "textbugger"),
}
SUBSTITUTES = {kind.stands_in_for: name for name, kind in ATTACKS.items() if kind.stands_in_for}


@dataclasses.dataclass(frozen=True)
class ResourcePaths:
    """None stands for the usual place."""

    vectors: Path | None = None
    use: Path | None = None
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

    def applicable(self, paths: ResourcePaths) -> dict[str, Any]:
        """Return all that decides the outcomes, under the names of its flags."""
        needs = ATTACKS[self.attack].needs
        settings = dataclasses.asdict(self)
        if "masked_lm" not in needs:
            del settings["candidates"], settings["subword_limit"]
        return settings | {name: str(getattr(paths, name) or "default") for name in needs}
