"""Builds an attack from TextAttack's own recipe, handing it our parts in place of its downloads.

So the thresholds, the search and the order of constraints are TextAttack's and not a copy.
"""

import functools
import sys
from typing import Any

from floodingx_ext._edits import loose_synonyms
from floodingx_ext._utils import replaced, require
from floodingx_ext.robustness._attacks.kinds import ATTACKS, AttackSettings
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._attacks.textattack import parts
from floodingx_ext.robustness._attacks.textattack.library import textattack

RECIPES = {
    "textfooler": textattack.attack_recipes.TextFoolerJin2019,
    "bert-attack": textattack.attack_recipes.BERTAttackLi2020,
    "textbugger": textattack.attack_recipes.TextBuggerLi2018,
}
_IN_ALL = ("UniversalSentenceEncoder", "StopwordModification", "UntargetedClassification")
_PARTS_OF = {
    "textfooler": (*_IN_ALL, "WordSwapEmbedding", "WordEmbeddingDistance", "PartOfSpeech"),
    "bert-attack": (*_IN_ALL, "WordSwapMaskedLM"),
    "textbugger": (*_IN_ALL, "WordSwapEmbedding", "WordSwapHomoglyphSwap"),
}


class _LeftOut(textattack.constraints.Constraint):  # type: ignore[misc]
    """Takes the place of a constraint that a substitute goes without."""

    def __init__(self, **_: Any):
        super().__init__(compare_against_original=True)

    def _check_constraint(self, *_: Any) -> bool:
        return True


def build_attack(
    settings: AttackSettings, victim: Any, resources: Resources, **overrides: Any
) -> Any:
    """``overrides`` replaces classes of the recipe by name, over our own choices."""
    kind = ATTACKS[settings.attack]
    own = {
        "StopwordModification": parts.StopwordsInAnyCase,
        "WordSwapHomoglyphSwap": parts.HomoglyphSwap,
        "WordSwapMaskedLM": lambda **_: parts.MaskedWordSwap(
            resources["masked_lm"], settings.candidates, settings.subword_limit
        ),
        **(_substitute_parts if kind.stands_in_for else _paper_parts)(resources),
    }
    if kind.stands_in_for:  # TextFooler's stop words ship inside TextAttack; NLTK's are a download
        constraints = _build("textfooler", victim, own).pre_transformation_constraints
        own["StopwordModification"] = lambda **_: next(
            c for c in constraints if isinstance(c, parts.StopwordsInAnyCase)
        )
    if kind.twin_of:
        own["UntargetedClassification"] = parts.MarginGoal
    attack = _build(kind.stands_in_for or kind.twin_of or settings.attack, victim, own | overrides)
    attack.pre_transformation_constraints.append(parts.WholeWords())
    attack.constraints.insert(0, parts.NothingOffensive())
    if settings.max_changed is not None:
        attack.constraints.insert(0, parts.FewChanges(settings.max_changed))  # the cheapest first
    if settings.min_similarity is not None:
        whole_text = {"threshold": settings.min_similarity, "compare_against_original": True}
        attack.constraints.append(parts.Similarity(resources["encoder"], "cosine", **whole_text))
    if settings.query_budget is not None:
        attack.goal_function.query_budget = settings.query_budget
    return attack


def _paper_parts(resources: Resources) -> dict[str, Any]:
    def with_vectors(part: Any) -> Any:
        return lambda **options: part(embedding=resources["vectors"], **options)

    return {
        "UniversalSentenceEncoder": functools.partial(parts.Similarity, resources["use"]),
        "WordSwapEmbedding": with_vectors(textattack.transformations.WordSwapEmbedding),
        "WordEmbeddingDistance": with_vectors(
            textattack.constraints.semantics.WordEmbeddingDistance
        ),
    }


def _substitute_parts(resources: Resources) -> dict[str, Any]:
    return {
        "UniversalSentenceEncoder": functools.partial(parts.Similarity, resources["encoder"]),
        "WordSwapEmbedding": lambda **options: parts.SynonymSwap(
            lambda word: loose_synonyms(word, resources["wordnet"]), **options
        ),
        "WordEmbeddingDistance": _LeftOut,
        "PartOfSpeech": _LeftOut,
    }


def _build(recipe_name: str, victim: Any, classes: dict[str, Any]) -> Any:
    recipe = RECIPES[recipe_name]
    module = sys.modules[recipe.__module__]
    require(module, *_PARTS_OF[recipe_name])  # or the recipe would silently use its stock part
    with replaced(
        module, **{name: part for name, part in classes.items() if hasattr(module, name)}
    ):
        return recipe.build(victim)
