"""Real gradients to measure on."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, logging

from examples.labelled_text import SAMPLE, read_rows

HUB_NAMES = {"base": "google-bert/bert-base-uncased", "tiny": "google/bert_uncased_L-2_H-128_A-2"}
_TWO_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS: dict[str, dict[str, int]] = {
    "base": {},
    "tiny": {**_TWO_LAYERS, "hidden_size": 128, "intermediate_size": 512},
    # 0.24 M values, so that 1,280 per-sample gradients fit in memory. It has no trained weights.
    "micro": {
        **_TWO_LAYERS,
        "hidden_size": 64,
        "intermediate_size": 256,
        "vocab_size": 2000,
        "max_position_embeddings": 64,
    },
}


def load_bert(size: str, pretrained: bool, device: torch.device) -> Any:
    logging.set_verbosity_error()
    torch.manual_seed(0)
    if pretrained:
        return BertForSequenceClassification.from_pretrained(HUB_NAMES[size]).to(device)
    return BertForSequenceClassification(BertConfig(**CONFIGS[size])).to(device)


def bert_gradients(
    size: str, count: int, pretrained: bool, device: torch.device
) -> list[list[Tensor]]:
    """Return the gradients of ``count`` texts of alternating classes, 0 and 1."""
    pretrained = pretrained and size in HUB_NAMES
    model = load_bert(size, pretrained, device).eval()
    if pretrained:
        tokenizer = AutoTokenizer.from_pretrained(HUB_NAMES[size])
        texts = [text for text, _ in read_rows(SAMPLE)[:count]]
        tokens = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    else:
        tokens = list(torch.randint(model.config.vocab_size, (count, 1, 32)))
    grads = []
    for index, ids in enumerate(tokens):
        loss = model(ids.to(device), labels=torch.tensor([index % 2], device=device)).loss
        grads.append(list(torch.autograd.grad(loss, list(model.parameters()))))
    return grads
