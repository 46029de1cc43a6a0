"""Imports TextAttack without its downloads. The package's other modules take it from here."""

import contextlib
import functools
import logging
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from floodingx_ext._utils import replaced


def _import_textattack() -> Any:
    # These read their cache folders at import, and TextAttack is about to redirect those.
    import datasets  # noqa: F401
    import nltk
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
    textattack.shared.logger.setLevel(logging.ERROR)
    return textattack


textattack = _import_textattack()


def on_the_cpu() -> contextlib.AbstractContextManager[None]:
    """TextAttack's own tensors are tiny, and some are float64. Our models choose their device."""
    return replaced(textattack.shared.utils, device=torch.device("cpu"))


# For every candidate, TextAttack splits each word of the text again, twice.
_words = functools.lru_cache(2**16)(textattack.shared.utils.words_from_text)
textattack.shared.attacked_text.words_from_text = lambda text: list(_words(text))
