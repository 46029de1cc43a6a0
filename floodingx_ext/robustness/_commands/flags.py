"""The flags that ``attack`` and ``table`` share."""

import importlib.util
from argparse import ArgumentParser
from pathlib import Path

from floodingx_ext.finetune._commands import flag_types as types
from floodingx_ext.robustness._attacks import AttackSettings, ResourcePaths


def require_textattack() -> None:
    """Say so at once. The commands import it only after their quick checks: it takes seconds."""
    if importlib.util.find_spec("textattack") is None:
        raise ModuleNotFoundError(name="textattack")


def add_attack_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("limits of an attack").add_argument
    add("--query-budget", type=types.whole(2), metavar="N", help="an example (default: no limit)")
    add(
        "--candidates",
        type=types.whole(1),
        metavar="K",
        help=f"of the masked language model (default: {AttackSettings.candidates}; the paper: 48)",
    )
    add(
        "--subword-limit",
        type=types.whole(1),
        metavar="N",
        help=f"joined word pieces to try for a word (default: {AttackSettings.subword_limit})",
    )
    add = parser.add_argument_group("resources (default: their usual places)").add_argument
    add("--vectors", type=Path, metavar="FOLDER", help="the counter-fitted vectors, paragramcf")
    add("--use", type=Path, metavar="FOLDER", help="the Universal Sentence Encoder")
    add("--nltk-data", type=Path, metavar="FOLDER", help="NLTK's stopwords, tagger and WordNet")
    add("--wordnet", type=Path, metavar="FOLDER", help="WordNet's database files")
    add("--masked-lm", metavar="NAME", help=f"default: {ResourcePaths.masked_lm}")
    add("--encoder", metavar="NAME", help=f"for the substitutes (default: {ResourcePaths.encoder})")
