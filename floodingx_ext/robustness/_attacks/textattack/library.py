"""Imports TextAttack without its downloads. The package's other modules take it from here."""

import contextlib
import functools
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import nltk
import torch

from floodingx_ext._utils import replaced


def _import_textattack() -> Any:
    # These read their cache folders at import, and TextAttack is about to redirect those.
    import datasets  # noqa: F401
    import transformers.utils.hub  # noqa: F401

    # At its first import TextAttack downloads six NLTK packages, and then fails without the
    # stopwords, which only its augmenters need at that point.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TA_CACHE_DIR=cache),
        mock.patch.object(nltk.corpus, "stopwords", mock.Mock(words=lambda _: [])),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        Path(cache, "post_install_check_3").touch()
        import textattack
    usual = os.environ.get("TA_CACHE_DIR", os.path.expanduser("~/.cache/textattack"))
    for module in (textattack.shared.utils, textattack.shared.utils.install):
        if cache == module.TEXTATTACK_CACHE_DIR:  # which is gone, and the caller may download later
            module.TEXTATTACK_CACHE_DIR = usual
    return textattack


textattack = _import_textattack()
_words = functools.lru_cache(2**16)(textattack.shared.utils.words_from_text)


@contextlib.contextmanager
def tuned(nltk_data: Path | None) -> Iterator[None]:
    """Set TextAttack's and NLTK's globals for our attacks, and put them back afterwards."""
    shared, level = textattack.shared, textattack.shared.logger.level
    with (
        # Its own tensors are tiny, and some are float64. Our models choose their device.
        replaced(shared.utils, device=torch.device("cpu")),
        # For every candidate, it splits each word of the text again, twice.
        replaced(shared.attacked_text, words_from_text=lambda text: list(_words(text))),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(shared.logger.setLevel, level)
        shared.logger.setLevel(logging.ERROR)
        if nltk_data is not None:
            nltk.data.path.insert(0, folder := str(nltk_data.resolve()))
            stack.callback(nltk.data.path.remove, folder)
        yield
