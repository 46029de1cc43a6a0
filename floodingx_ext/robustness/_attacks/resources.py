"""Finds and loads what an attack needs, and says how to get what is missing."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy
import torch

from floodingx_ext._edits import GET_WORDNET, WordNet, find_wordnet
from floodingx_ext._utils import install_advice
from floodingx_ext.robustness._attacks.kinds import (
    ATTACKS,
    SUBSTITUTES,
    AttackSettings,
    ResourcePaths,
)

_USE_ADDRESS = "https://tfhub.dev/google/universal-sentence-encoder"
_NLTK_NEEDS = {"textfooler": "tagger", "bert-attack": "stopwords", "textbugger": "stopwords"}

# What each resource is, and the way to get it.
_ADVICE = {
    "vectors": (
        "The counter-fitted word vectors",
        'Fetch them with: python -c "from textattack.shared import WordEmbedding as w; '
        'w.counterfitted_GLOVE_embedding()". Or pass --vectors with their folder, paragramcf.',
    ),
    "tagger": (
        "NLTK's part-of-speech tagger",
        "Run: python -m nltk.downloader averaged_perceptron_tagger_eng universal_tagset. "
        "Or pass --nltk-data.",
    ),
    "stopwords": (
        "NLTK's stopwords",
        "Run: python -m nltk.downloader stopwords. Or pass --nltk-data.",
    ),
    "use": (
        "The Universal Sentence Encoder",
        f"{install_advice('paper-attacks')} It then comes from {_USE_ADDRESS}, or from the folder "
        "that --use names.",
    ),
    "wordnet": (
        "WordNet",
        f"{GET_WORDNET} Or pass --wordnet with a folder that holds data.noun. The attack one-typo "
        "needs no resource.",
    ),
    "masked_lm": ("The masked language model", "Pass --masked-lm with a hub name or a folder."),
    "encoder": ("The sentence encoder", "Pass --encoder with a hub name or a folder."),
}


class Resources:
    """Loads everything that ``attacks`` need at once, so that nothing fails hours later."""

    def __init__(
        self, attacks: Iterable[AttackSettings], paths: ResourcePaths, device: torch.device
    ):
        self.paths, self._device = paths, device
        users: dict[str, list[str]] = {}
        for settings in attacks:
            attack = ATTACKS[settings.attack].twin_of or settings.attack
            for need in filter(None, (*settings.needs, _NLTK_NEEDS.get(attack))):
                if attack not in users.setdefault(need, []):
                    users[need].append(attack)
        self._loaded: dict[str, Any] = {}
        causes: dict[str, str] = {}
        for need in (need for need in _ADVICE if need in users):
            if (
                causes
                and need in ("masked_lm", "encoder")
                and not Path(getattr(paths, need)).exists()
            ):
                continue  # no download for an attack that cannot start
            try:
                self._loaded[need] = getattr(self, f"_load_{need}")()
            except Exception as error:  # five libraries, with no base class in common
                causes[need] = next(
                    filter(None, (s.strip(" *") for s in str(error).splitlines())), ""
                )
        if causes:
            raise ValueError(_missing(causes, users))

    def __getitem__(self, need: str) -> Any:
        return self._loaded[need]

    def _load_vectors(self) -> Any:
        cache = Path(os.environ.get("TA_CACHE_DIR", "~/.cache/textattack")).expanduser()
        folder = self.paths.vectors or cache / "word_embeddings" / "paragramcf"
        # TextAttack's two other files only hold cosines and distances that it can compute.
        words = numpy.load(folder / "wordlist.pickle", allow_pickle=True)
        vectors, neighbours = (numpy.load(folder / name) for name in ("paragram.npy", "nn.npy"))
        if not len(words) <= min(len(vectors), len(neighbours)):
            raise ValueError(f"{folder} lists more words than it has vectors or neighbours")
        by_index = {index: word for word, index in words.items()}
        return _searching().textattack.shared.WordEmbedding(vectors, words, by_index, neighbours)

    def _load_tagger(self) -> None:
        with _searching().tuned(self.paths.nltk_data):
            _searching().nltk.pos_tag(["word"], tagset="universal")

    def _load_stopwords(self) -> Any:
        with _searching().tuned(self.paths.nltk_data):
            return _searching().nltk.corpus.stopwords.words("english")

    def _load_use(self) -> Any:
        location = str(self.paths.use or f"{_USE_ADDRESS}/{self.paths.use_version}")
        encoders = _searching().encoders
        return encoders.remembering(encoders.universal_sentence_encoder(location))

    def _load_wordnet(self) -> WordNet:
        return find_wordnet(self.paths.wordnet, self.paths.nltk_data)

    def _load_masked_lm(self) -> Any:
        return _searching().encoders.MaskedLM(self.paths.masked_lm, self._device)

    def _load_encoder(self) -> Any:
        encoders = _searching().encoders
        return encoders.remembering(encoders.mean_pooled_encoder(self.paths.encoder, self._device))


def _searching() -> Any:
    """Import TextAttack only for the attacks that need it."""
    return importlib.import_module(f"{__package__}.textattack")


def _missing(causes: dict[str, str], users: dict[str, list[str]]) -> str:
    lines = ["The attack cannot start, because resources are missing."]
    for need, cause in causes.items():
        name, advice = _ADVICE[need]
        lines.append(f"- {name}, for {', '.join(users[need])}: {cause}\n  {advice}")
    blocked = dict.fromkeys(a for need in causes for a in users[need] if a in SUBSTITUTES)
    if blocked:
        substitutes = ", ".join(SUBSTITUTES[attack] for attack in blocked)
        lines.append(f"Similar attacks that need less, and give other figures: {substitutes}.")
    return "\n".join(lines)
