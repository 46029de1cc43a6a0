"""Made-up resources in the real ones' formats, over the small model's vocabulary."""

import importlib.machinery
import importlib.util
import json
import pickle
import zlib
from unittest import mock

import numpy
import torch
import transformers

from tests.finetune.helpers import BAD, GOOD, SIZES, VOCABULARY, save_tokenizer

SYNSETS = {
    "noun": [["film", "picture_show", "plot"], ["cast", "Mould"]],
    "verb": [["film", "shoot"], ["cast", "throw"]],
    "adj": [["good", "fine(p)", "poor"], ["bad", "dull", "great"], ["fine", "dull"]],
    "adv": [["very", "really"]],
}


def write_wordnet(folder):
    folder.mkdir(parents=True)
    for part, synsets in SYNSETS.items():
        data, senses = ["  1 A licence stands here."], {}
        for number, lemmas in enumerate(synsets):
            words = " ".join(f"{lemma} 0" for lemma in lemmas)
            data.append(f"{number:08} 00 {part[0]} {len(lemmas):02x} {words} 000 | a gloss")
            for lemma in lemmas:
                senses.setdefault(lemma.lower().removesuffix("(p)"), []).append(f"{number:08}")
        index = [
            f"{w} {part[0]} {len(s)} 1 @ {len(s)} 0 {' '.join(s)}  " for w, s in senses.items()
        ]
        (folder / f"data.{part}").write_text("\n".join(data))
        (folder / f"index.{part}").write_text("\n".join(index))
        (folder / f"{part}.exc").write_text("threw throw\n" if part == "verb" else "")


def write_vectors(folder):
    folder.mkdir(parents=True)
    words = VOCABULARY[5:]
    vectors = numpy.random.default_rng(0).normal(0.9, 1, (len(words), 6))
    vectors /= numpy.linalg.norm(vectors, axis=1, keepdims=True)
    numpy.save(folder / "paragram.npy", vectors)
    numpy.save(folder / "nn.npy", (-vectors @ vectors.T).argsort())
    tables = {name: {row: {} for row in range(len(words))} for name in ("mse_dist.p", "cos_sim.p")}
    tables["wordlist.pickle"] = {word: row for row, word in enumerate(words)}
    for name, table in tables.items():
        (folder / name).write_bytes(pickle.dumps(table))


def write_nltk_data(folder):
    tagger = "taggers/averaged_perceptron_tagger_eng/averaged_perceptron_tagger_eng"
    files = {
        "corpora/stopwords/english": "the\na\nand\n",
        "taggers/universal_tagset/en-ptb.map": "JJ\tADJ\nNN\tNOUN\n",
        f"{tagger}.weights.json": "{}",
        f"{tagger}.tagdict.json": json.dumps(dict.fromkeys(GOOD + BAD, "JJ")),
        f"{tagger}.classes.json": '["NN"]',
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def write_masked_lm(folder):
    torch.manual_seed(0)
    pieces = ["##s", "##ly", "##ing", "!"]
    config = transformers.BertConfig(vocab_size=len(VOCABULARY) + len(pieces), **SIZES)
    config.max_position_embeddings = 512
    model = transformers.BertForMaskedLM(config)
    model.cls.predictions.bias.data[:5] = -10  # as a trained one, it offers no special token
    model.save_pretrained(folder)
    save_tokenizer(folder)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY + pieces) + "\n")


def write_all(folder):
    write_wordnet(folder / "wordnet")
    write_vectors(folder / "word_embeddings" / "paragramcf")
    write_nltk_data(folder / "nltk_data")
    write_masked_lm(folder / "bert-base-uncased")
    return folder


TENSORFLOW = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("tensorflow", None))
TENSORFLOW.config = mock.Mock()


class TensorFlowHub:
    """Its encoder counts pairs of letters, so a small edit keeps a text similar."""

    @staticmethod
    def load(_):
        def counts(text):
            buckets = [zlib.crc32(text[i : i + 2].encode()) % 97 for i in range(len(text))]
            return torch.bincount(torch.tensor(buckets), minlength=97).float()

        return lambda texts: {"outputs": torch.stack([counts(text) for text in texts])}
