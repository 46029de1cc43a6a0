"""What an attack finds on one example."""

from typing import NamedTuple

Texts = tuple[str, ...]


class Example(NamedTuple):
    texts: Texts
    label: int  # an index into the model's classes
    place: str  # for messages


class Outcome(NamedTuple):
    name: str  # one of OUTCOMES in metrics.py
    answer: int
    queries: int
    original: Texts  # the whole row, as far as it was attacked
    adversarial: Texts | None
    seconds: float
    ends_its_batch: bool = True  # or the next outcome is already known
