"""Builds an attack from TextAttack's own recipe, handing it our parts in place of its downloads.

So the thresholds, the search and the order of constraints are TextAttack's and not a copy.
"""

import functools
import sys
from typing import Any
from unittest import mock

from floodingx_ext.robustness import _parts
from floodingx_ext.robustness._attacks import ATTACKS, AttackSettings
from floodingx_ext.robustness._resources import Resources
from floodingx_ext.robustness._textattack import textattack

RECIPES = {
    "textfooler": textattack.attack_recipes.TextFoolerJin2019,
    "bert-attack": textattack.attack_recipes.BERTAttackLi2020,
    "textbugger": textattack.attack_recipes.TextBuggerLi2018,
}
_Stopwords = textattack.constraints.pre_transformation.StopwordModification


class _LeftOut(textattack.constraints.Constraint):  # type: ignore[misc]
    """Takes the place of a constraint that a substitute goes without."""

    def __init__(self, **_: Any):
        super().__init__(compare_against_original=True)

    def _check_constraint(self, *_: Any) -> bool:
        return True


def build_attack(settings: AttackSettings, victim: Any, resources: Resources, **parts: Any) -> Any:
    """``parts`` replaces classes of the recipe by name, over our own choices."""
    kind = ATTACKS[settings.attack]
    own = {
        "WordSwapHomoglyphSwap": _parts.HomoglyphSwap,
        "WordSwapMaskedLM": lambda **_: _parts.MaskedWordSwap(
            resources["masked_lm"], settings.candidates, settings.subword_limit
        ),
        **(_substitute_parts if kind.stands_in_for else _paper_parts)(resources),
    }
    attack = _build(kind.stands_in_for or settings.attack, victim, own | parts)
    if settings.query_budget is not None:
        attack.goal_function.query_budget = settings.query_budget
    return attack


def _paper_parts(resources: Resources) -> dict[str, Any]:
    def with_vectors(part: Any) -> Any:
        return lambda **options: part(embedding=resources["vectors"], **options)

    return {
        "UniversalSentenceEncoder": functools.partial(_parts.Similarity, resources["use"]),
        "WordSwapEmbedding": with_vectors(textattack.transformations.WordSwapEmbedding),
        "WordEmbeddingDistance": with_vectors(
            textattack.constraints.semantics.WordEmbeddingDistance
        ),
    }


def _substitute_parts(resources: Resources) -> dict[str, Any]:
    return {
        "UniversalSentenceEncoder": functools.partial(_parts.Similarity, resources["encoder"]),
        "WordSwapEmbedding": lambda **options: _parts.SynonymSwap(resources["wordnet"], **options),
        "WordEmbeddingDistance": _LeftOut,
        "PartOfSpeech": _LeftOut,
        "StopwordModification": functools.partial(_Stopwords, stopwords=_textfooler_stopwords()),
    }


def _textfooler_stopwords() -> set[str]:
    """Return the one list that ships inside TextAttack. NLTK's is a download."""
    names = ("WordSwapEmbedding", "WordEmbeddingDistance", "StopwordModification", "Attack")
    stand_ins = {name: mock.Mock() for name in (*names, "UntargetedClassification")}
    _build("textfooler", None, stand_ins)
    return set(stand_ins["StopwordModification"].call_args.kwargs["stopwords"])


def _build(recipe_name: str, victim: Any, parts: dict[str, Any]) -> Any:
    recipe = RECIPES[recipe_name]
    with mock.patch.dict(vars(sys.modules[recipe.__module__]), parts):
        return recipe.build(victim)
