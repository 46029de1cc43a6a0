"""The examples' input, read as the ``floodingx`` command reads it."""

from pathlib import Path

from floodingx_ext.data import read_examples

# Eighty made-up film reviews, model-written and model-labelled.
SAMPLE = Path(__file__).with_name("sample.tsv")


def read_rows(path: Path) -> list[tuple[str, str]]:
    """Return (text, label) rows. The two texts of a pair are joined."""
    examples = read_examples(path)
    return list(zip(map(" ".join, examples.texts), examples.labels, strict=True))
