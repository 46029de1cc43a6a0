"""Column names whose meaning is clear."""

import re

LABELS = (
    *("label", "labels", "goldlabel", "target", "class", "classindex", "y"),
    *("sentiment", "polarity", "category", "topic", "intent", "quality", "isduplicate"),
)
TEXTS = (
    *("text", "sentence", "review", "reviewtext", "content", "comment", "commenttext"),
    *("document", "tweet", "message", "body", "phrase", "utterance"),
)
PAIRS = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "answer"),
    ("question1", "question2"),
    ("1string", "2string"),
    ("title", "description"),
)


def key(name: str) -> str:
    """Return the name without its case, spaces and punctuation: "#1 String" is "1string"."""
    return re.sub(r"[\W_]", "", name.casefold()) or name
