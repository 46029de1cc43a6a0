"""Our parts for TextAttack's recipes. Those that replace a stock part give what it gives,
except for the synonyms, the stop words and the margin.
"""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from floodingx_ext import _edits
from floodingx_ext.robustness._attacks.textattack.encoders import Encode, MaskedLM
from floodingx_ext.robustness._attacks.textattack.library import textattack
from floodingx_ext.robustness._changes import changed_words

_is_one_word = textattack.shared.utils.is_one_word
_CONTRACTION = re.compile(r"\b\w+(?:[\u2019\u02bc]\w+)+")


class Similarity(textattack.constraints.semantics.sentence_encoders.SentenceEncoder):  # type: ignore[misc]
    def __init__(self, encode: Encode, metric: str = "angular", **options: Any):
        super().__init__(metric=metric, **options)
        self.encode = encode

    def _score_list(self, starting_text: Any, candidates: list[Any]) -> Tensor:
        is_waived = self.skip_text_shorter_than_window and all(
            len(candidate.words) < self.window_size for candidate in candidates
        )
        if is_waived:  # TextAttack would encode them, and then overwrite the scores
            return torch.ones(len(candidates))
        scores: Tensor = super()._score_list(starting_text, candidates)
        return scores


class MaskedWordSwap(textattack.transformations.WordSwap):  # type: ignore[misc]
    """BERT-Attack's candidates, without padding and with a bound on the sub-word search.

    For a word of n pieces, TextAttack 0.3.11 scores all K^n joined candidates, discards the
    ranking, and keeps the first K that form one word. Stopping at those K changes nothing.
    """

    def __init__(self, language_model: MaskedLM, candidates: int, subword_limit: int):
        super().__init__()
        self._lm, self._candidates, self._subword_limit = language_model, candidates, subword_limit

    def _get_transformations(self, text: Any, indices: Iterable[int]) -> list[Any]:
        return [
            text.replace_word_at_index(index, word)
            for index in indices
            for word in self._replacements(text, index)
            if word != text.words[index]
        ]

    def _replacements(self, text: Any, index: int) -> list[str]:
        tokenizer = self._lm.tokenizer
        masked = self._lm.token_ids(text.replace_word_at_index(index, tokenizer.mask_token).text)
        if tokenizer.mask_token_id not in masked:  # the word lies beyond the model's reach
            return []
        start, pieces = masked.index(tokenizer.mask_token_id), tokenizer.tokenize(text.words[index])
        best = self._lm.best_tokens(text.text, self._candidates)[start : start + len(pieces)]
        options = [tokenizer.convert_ids_to_tokens(ids.tolist()) for ids in best]
        if len(options) == 1:
            return [token for token in options[0] if _is_one_word(token) and "##" not in token]
        tried = itertools.islice(itertools.product(*options), self._subword_limit)
        joined = ("".join(tokens).replace("##", "") for tokens in tried)
        return list(itertools.islice(filter(_is_one_word, joined), self._candidates))


class SynonymSwap(textattack.transformations.WordSwap):  # type: ignore[misc]
    """WordNet's synonyms, for the words of English texts."""

    def __init__(self, synonyms: Callable[[str], list[str]], max_candidates: int):
        super().__init__()
        self._synonyms, self._max_candidates = synonyms, max_candidates

    def _get_transformations(self, text: Any, indices: Iterable[int]) -> list[Any]:
        original = text  # earlier typos must not change the language
        while previous := original.attack_attrs.get("previous_attacked_text"):
            original = previous
        # Each text of a pair has its own language.
        columns = original.tokenizer_input
        columns = [columns] if isinstance(columns, str) else columns
        in_english: list[bool] = []
        for column, words in zip(columns, text.words_per_input, strict=True):
            in_english += [_edits.is_english(column)] * len(words)
        swaps: list[Any] = super()._get_transformations(text, [i for i in indices if in_english[i]])
        return swaps

    def _get_replacement_words(self, word: str) -> list[str]:
        return list(filter(_is_one_word, self._synonyms(word)))[: self._max_candidates]


class HomoglyphSwap(textattack.transformations.WordSwapHomoglyphSwap):  # type: ignore[misc]
    def __init__(self) -> None:
        # Its last step opens a table that the wheel lacks, and that TextBugger does not use.
        with contextlib.suppress(FileNotFoundError):
            super().__init__()


class MarginGoal(textattack.goal_functions.UntargetedClassification):  # type: ignore[misc]
    """Steers by the lead of the best wrong logit, which no scaling of the logits can flatten."""

    def _process_model_outputs(self, _: Any, logits: Any) -> Tensor:
        return torch.as_tensor(logits).double()

    def _get_score(self, logits: Tensor, _: Any) -> Tensor:
        label = self.ground_truth_output
        return torch.cat([logits[:label], logits[label + 1 :]]).max() - logits[label]


class StopwordsInAnyCase(textattack.constraints.pre_transformation.StopwordModification):  # type: ignore[misc]
    """TextAttack keeps "no", but lets a search replace "No"."""

    def _get_modifiable_indices(self, text: Any) -> set[int]:
        return {i for i, word in enumerate(text.words) if word.lower() not in self.stopwords}


class NothingOffensive(textattack.constraints.Constraint):  # type: ignore[misc]
    """Refuses a candidate that brings a slur or an obscenity into a text."""

    def __init__(self) -> None:
        super().__init__(compare_against_original=False)

    def _check_constraint(self, candidate: Any, current: Any) -> bool:
        before, after = collections.Counter(current.words), collections.Counter(candidate.words)
        replaced = " ".join(before - after)
        return not any(_edits.makes_offensive(replaced, word) for word in after - before)


class WholeWords(textattack.constraints.PreTransformationConstraint):  # type: ignore[misc]
    """Keeps what TextAttack takes for words outside prose, or beside a typographic apostrophe."""

    def _get_modifiable_indices(self, text: Any) -> set[int]:
        prose = _CONTRACTION.sub(
            lambda found: _edits.BLANK * len(found[0]), _edits.prose(text.text)
        )
        indices, end = set(), 0
        for index, word in enumerate(text.words):
            start = text.text.find(word, end)
            end = start + len(word)
            if _edits.BLANK not in prose[start:end]:
                indices.add(index)
        return indices


class FewChanges(textattack.constraints.Constraint):  # type: ignore[misc]
    """Allows a share of the words to change, rounded down, and always one word."""

    def __init__(self, share: float):
        super().__init__(compare_against_original=True)
        self._share = share

    def _check_constraint(self, candidate: Any, original: Any) -> bool:
        changed = changed_words(original.text, candidate.text)
        return changed == 1 or changed / len(original.text.split()) <= self._share
