"""A model and data small enough to train in a test, with no download."""

import json
import random

import torch
import transformers
from safetensors.torch import load_file

from floodingx_ext._options import Parsed
from floodingx_ext._runs.processes import Processes
from floodingx_ext.data._examples import Examples
from floodingx_ext.data._splits import Splits
from floodingx_ext.finetune._train import StoredRun, base_model_of, settings_for, source_of
from floodingx_ext.finetune._train.runs import make_job

GOOD, BAD = ["good", "fine", "great"], ["bad", "dull", "poor"]
FILLER = ["the", "film", "was", "a", "plot", "and", "very", "cast"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *FILLER]
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 40,
}


def save_tokenizer(folder):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')


def save_small_model(folder, **options):
    torch.manual_seed(0)
    options = {"vocab_size": len(VOCABULARY), "initializer_range": 0.05, **SIZES, **options}
    model = transformers.BertModel(transformers.BertConfig(**options))
    # In place of pretraining, without which it is luck when learning starts: words that mean
    # the same lie together, and attention passes them on.
    words, attention = (
        model.embeddings.word_embeddings.weight.data,
        model.encoder.layer[0].attention,
    )
    words[5:8, :8] += 0.5
    words[8:11, :8] -= 0.5
    attention.self.value.weight.data += torch.eye(16)
    attention.output.dense.weight.data += torch.eye(16)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def make_rows(count, seed=0):
    """Texts of several lengths, in which one word gives the label."""
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        words = generator.choices(FILLER, k=generator.randint(1, 7))
        words.append(generator.choice(GOOD if index % 2 else BAD))
        generator.shuffle(words)
        rows.append((" ".join(words), "pos" if index % 2 else "neg"))
    return rows


def write_rows(path, count=40, seed=0):
    path.write_text("text,label\n" + "".join(f"{t},{c}\n" for t, c in make_rows(count, seed)))
    return path


def make_pairs(count):
    first, second = make_rows(count, 1), make_rows(count, 2)
    texts = [(a, b) for (a, _), (b, _) in zip(first, second, strict=True)]
    labels = [label for _, label in first]
    return Examples("pairs", texts, labels, range(count), "row", ["a", "b"], "label", [])


def make_settings(method, **given):
    return settings_for(method, Parsed({k: v for k, v in given.items() if v is not None}, {}))


def job_for(model, method, rows=8, processes=None, **options):
    pairs = make_pairs(rows)
    settings = make_settings(method, **{"model": str(model), "batch_size": 8, **options})
    return make_job(
        settings, Splits(pairs, pairs, ["neg", "pos"]), processes or Processes(torch.device("cpu"))
    )


def weights(folder):
    return load_file(folder / "model.safetensors")


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def as_of_an_earlier_release(folder):
    """Give a run the settings.json of a release that stored paths, and no keys or versions."""
    stored = StoredRun(folder).description()
    stored["settings"]["model"] = base_model_of(stored)
    stored["source"] |= {name: str(path) for name, path in source_of(stored).paths().items()}
    for name in ("trained_on", "paths", "rows", "edit_set"):
        del stored[name]
    del stored["source"]["split_version"]
    StoredRun(folder).private_file.unlink()
    (folder / "settings.json").write_text(json.dumps(stored))


def assert_same_run(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)
    assert log_of(folder) == log_of(other)
