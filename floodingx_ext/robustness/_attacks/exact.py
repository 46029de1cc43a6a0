"""The attacks that do not search: they try every edit of one word, until one changes the answer."""

import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence

from tqdm import tqdm

from floodingx_ext import _edits
from floodingx_ext._edits import Edit
from floodingx_ext.robustness._attacks.outcomes import Example, Outcome, Texts
from floodingx_ext.robustness._attacks.resources import Resources
from floodingx_ext.robustness._victims.victim import Victim

_FIRST_ROUND, _LONGEST_ROUND = 8, 64  # in edits of each example; most failures come early
_CHARACTERS_AT_ONCE = 2_000_000  # of edited texts, which bounds the memory
_SECONDS_AT_ONCE = 30  # which bounds the wait for progress, and the work that a kill can lose
_ROWS_TO_TIME = 32


@dataclasses.dataclass
class _Pending:
    example: Example
    edits: list[tuple[int, Edit]]  # with the column of each
    queries: int = 1
    answer: int | None = None  # once it is wrong
    adversarial: Texts | None = None

    @property
    def characters(self) -> int:
        return (len(self.edits) + 1) * sum(map(len, self.example.texts))

    def next_round(self, size: int) -> list[Texts]:
        texts, tried = self.example.texts, self.queries - 1
        edits = self.edits[tried : tried + size] if self.answer is None else []
        self.queries += len(edits)
        return [(*texts[:c], edit.apply(texts[c]), *texts[c + 1 :]) for c, edit in edits]


class EveryEdit:
    def __init__(self, name: str, resources: Resources, column: int | None):
        self._column = column
        self._edits_of: Callable[[str], list[Edit]] = _edits.typos
        if name == "one-synonym":
            self._edits_of = lambda text: _edits.synonyms(text, resources["wordnet"])

    def _columns(self, texts: Texts) -> Sequence[int]:
        return range(len(texts)) if self._column is None else [self._column]

    def can_edit(self, texts: Texts) -> bool:
        return any(self._edits_of(texts[column]) for column in self._columns(texts))

    def _pending(self, victim: Victim, example: Example) -> _Pending:
        texts = example.texts
        # An edit after the cut changes no token. In a pair, it could move the other text's cut.
        ends = victim.scorer.reach(texts) if len(texts) == 1 else list(map(len, texts))
        by_word: dict[object, list[tuple[int, Edit]]] = {}
        for column in self._columns(texts):
            for edit in self._edits_of(texts[column]):
                if edit.start < ends[column]:
                    by_word.setdefault((column, edit.start), []).append((column, edit))
        # Each word gets its first edit before any gets its second, to reach a weak word early.
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_word.values()))
        return _Pending(example, list(filter(None, in_turn)))

    def attack(self, victim: Victim, examples: Sequence[Example]) -> Generator[Outcome, None, None]:
        if not examples:
            return
        seconds_per_text = self._estimate_time(victim, examples)
        window, characters, seconds = [], 0, 0.0
        for number, example in enumerate(examples, 1):
            window.append(self._pending(victim, example))
            characters += window[-1].characters
            seconds += len(window[-1].edits) * seconds_per_text
            is_full = characters >= _CHARACTERS_AT_ONCE or seconds >= _SECONDS_AT_ONCE
            if is_full or number == len(examples):
                yield from _attack_together(victim, window)
                window, characters, seconds = [], 0, 0.0

    def _estimate_time(self, victim: Victim, examples: Sequence[Example]) -> float:
        """Say how long the attack may take, and return the seconds for one text."""
        sample, started = examples[:: len(examples) // _ROWS_TO_TIME + 1], time.monotonic()
        victim.logits([example.texts for example in sample])
        seconds_per_text = (time.monotonic() - started) / len(sample)
        edits = sum(len(self._pending(victim, example).edits) for example in sample)
        texts = edits * len(examples) / len(sample)
        print(
            f"Up to about {float(f'{texts:.2g}'):,.0f} texts to score, in about "
            f"{tqdm.format_interval(texts * seconds_per_text)} if no example fails early.",
            file=sys.stderr,
        )
        return seconds_per_text


def _attack_together(victim: Victim, window: Sequence[_Pending]) -> Iterator[Outcome]:
    started = time.monotonic()
    rows, size = [(each, each.example.texts) for each in window], _FIRST_ROUND
    while rows:
        answers = victim.logits([texts for _, texts in rows]).argmax(1).tolist()
        for (each, texts), answer in zip(rows, answers, strict=True):
            if each.answer is None and answer != each.example.label:
                each.answer = victim.wrong_answer(texts, each.example.label)
                if each.answer is not None and texts is not each.example.texts:
                    each.adversarial = texts
        rows = [(each, texts) for each in window for texts in each.next_round(size)]
        size = min(2 * size, _LONGEST_ROUND)
    seconds_per_query = (time.monotonic() - started) / sum(each.queries for each in window)
    for each in window:
        name = "failed" if each.answer is None else "succeeded" if each.adversarial else "skipped"
        answer = each.example.label if each.answer is None else each.answer
        seconds = each.queries * seconds_per_query
        texts, is_last = each.example.texts, each is window[-1]
        yield Outcome(name, answer, each.queries, texts, each.adversarial, seconds, is_last)
