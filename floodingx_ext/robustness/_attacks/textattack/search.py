"""An attack that searches, one example after another."""

import random
import time
from collections import OrderedDict
from collections.abc import Generator, Sequence
from typing import Any

import numpy

from floodingx_ext.robustness._attacks.kinds import AttackSettings
from floodingx_ext.robustness._attacks.outcomes import Example, Outcome, Texts
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._attacks.textattack.library import textattack, tuned
from floodingx_ext.robustness._attacks.textattack.recipes import build_attack
from floodingx_ext.robustness._victims.victim import Victim

_MARKER = textattack.shared.AttackedText.SPLIT_TOKEN
_OUTCOMES = {"SuccessfulAttackResult": "succeeded", "SkippedAttackResult": "skipped"}


class Search:
    def __init__(self, settings: AttackSettings, resources: Resources, column: int | None):
        self._settings, self._resources, self._column = settings, resources, column
        self._recipe: Any = None

    def _attacked(self, texts: Texts) -> Texts:
        return texts if self._column is None else texts[self._column : self._column + 1]

    def can_edit(self, texts: Texts) -> bool:
        if _MARKER in " ".join(texts):
            return True  # the attack names that row
        with tuned(self._resources.paths.nltk_data):
            # Proposing edits calls no model, so the class serves in its place.
            self._recipe = self._recipe or build_attack(self._settings, Victim, self._resources)
            text = textattack.shared.AttackedText(_named(self._attacked(texts)))
            limits = self._recipe.pre_transformation_constraints
            return any(
                self._recipe.transformation(text, limits, [i]) for i in range(text.num_words)
            )

    def attack(self, victim: Victim, examples: Sequence[Example]) -> Generator[Outcome, None, None]:
        for example in examples:
            if _MARKER in " ".join(self._attacked(example.texts)):
                raise ValueError(f"{example.place} holds {_MARKER}, where TextAttack cuts a text.")
        with tuned(self._resources.paths.nltk_data):
            attack = build_attack(self._settings, victim, self._resources)
            for example in examples:
                yield self._attack_one(attack, victim, example)

    def _attack_one(self, attack: Any, victim: Victim, example: Example) -> Outcome:
        started, column, texts = time.monotonic(), self._column, example.texts
        # Words that the model never sees would only use up queries.
        seen = victim.seen_part(texts)
        texts = seen if column is None else (*texts[:column], seen[column], *texts[column + 1 :])
        victim.set_row(texts, column)
        try:
            result = attack_text(attack, self._attacked(texts), example.label, self._settings.seed)
        except (AssertionError, LookupError, ValueError) as error:
            raise ValueError(f"{example.place} could not be attacked: {error!r}") from error
        name, final = _OUTCOMES.get(type(result).__name__, "failed"), result.perturbed_result
        edited = final.attacked_text.tokenizer_input
        edited = (edited,) if isinstance(edited, str) else tuple(edited)
        edited = edited if column is None else (*texts[:column], *edited, *texts[column + 1 :])
        answer = final.output
        if name == "succeeded" and (answer := victim.wrong_answer(edited, example.label)) is None:
            name, answer = "failed", example.label
        if name == "failed" and result.num_queries == self._settings.query_budget:
            name = "exhausted"
        adversarial = None if name == "skipped" else edited
        return Outcome(
            name, answer, result.num_queries, texts, adversarial, time.monotonic() - started
        )


def _named(texts: Texts) -> OrderedDict[str, str]:
    return OrderedDict(zip(("text", "text_pair"), texts, strict=False))


def attack_text(attack: Any, texts: Texts, label: int, seed: int) -> Any:
    """Attack one text or a pair, so that its result does not depend on those before it."""
    attack.clear_cache()  # or the scores of a text would outlive the other half of its pair
    random.seed(" ".join([str(seed), *texts]))
    numpy.random.seed(random.getrandbits(32))
    return attack.attack(_named(texts), label)
