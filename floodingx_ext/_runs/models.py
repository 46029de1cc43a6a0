"""What training and attacks both need of a Hugging Face model and its tokenizer."""

import functools
import inspect
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._utils import to_device

Batch = dict[str, Tensor]

DEFAULT_LENGTH = 512
UNLIMITED = 10**9


def model_inputs(
    model: Any, tokenizer: Any, texts: Sequence[Sequence[str]], max_length: int
) -> Batch:
    """Tokenise rows of one text or two, padded to the longest of them."""
    encoded = tokenized(model, tokenizer, texts, max_length, padding=True)
    return {name: to_device(torch.tensor(ids), model.device) for name, ids in encoded.items()}


def tokenized(
    model: Any, tokenizer: Any, texts: Sequence[Sequence[str]], max_length: int, padding: bool
) -> dict[str, list[list[int]]]:
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1
    encode = functools.partial(
        tokenizer,
        truncation=True,
        max_length=max_length,
        return_attention_mask=True,
        return_token_type_ids=has_segments or None,  # some tokenizers leave them out unasked
    )
    encoded = encode(*map(list, zip(*texts, strict=True)), padding=padding)
    if getattr(model.config, "is_encoder_decoder", False):
        # BART and T5 find a row's end by its end tokens, so a text must not add any.
        ends = encode(*["a"] * len(texts[0]))["input_ids"].count(tokenizer.eos_token_id)
        if any(ids.count(tokenizer.eos_token_id) > ends for ids in encoded["input_ids"]):
            rows = [_with_end_tokens_as_text(encode, tokenizer, row, ends) for row in texts]
            encoded = tokenizer.pad(rows, padding=padding)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # under peft
    if "token_type_ids" not in inspect.signature(inner.forward).parameters:
        encoded.pop("token_type_ids", None)
    return dict(encoded)


def _with_end_tokens_as_text(
    encode: Callable[..., Any], tokenizer: Any, row: Sequence[str], ends: int
) -> Any:
    for options in ({}, {"split_special_tokens": True}):
        encoded = encode(*row, **options)
        if encoded["input_ids"].count(tokenizer.eos_token_id) <= ends:
            return encoded
    # To SentencePiece the token is also an ordinary piece, which only a space breaks up.
    end = tokenizer.eos_token
    spaced = f"{end[:-1]} {end[-1]}"
    return encode(*(unicodedata.normalize("NFKC", text).replace(end, spaced) for text in row))


def load_tokenizer(name: str) -> Any:
    import transformers

    advice = f"{name} has no tokenizer files. Save the tokenizer beside the model"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (TypeError, AttributeError):  # transformers 4 goes on with None for the files' names
        raise ValueError(advice) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers 5 makes up an empty one
        raise ValueError(advice)
    return tokenizer


def load_weights(name: str, **options: Any) -> tuple[Any, list[str], list[str]]:
    """Return a classifier, the saved weights that it has no use for, and those that it made up."""
    import transformers

    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **options
    )
    # transformers 4 names a weight of another size, and transformers 5 adds its shapes.
    resized = [key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"]]
    return model, sorted(loading["unexpected_keys"]), [*loading["missing_keys"], *resized]


def make_ready(model: Any, tokenizer: Any) -> None:
    if getattr(model, "use_kernels", False):  # or a model on a GPU would fetch code from the hub
        model.set_use_kernels(False)
    if tokenizer.pad_token is None:  # GPT-2 and its kin
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id


def token_limit(model: Any, tokenizer: Any, if_unlimited: int = DEFAULT_LENGTH) -> int:
    """Models with relative positions, such as XLNet, have only their tokenizer's limit, if any."""
    positions = getattr(model.config, "max_position_embeddings", -1)
    for name, table in model.named_modules():  # RoBERTa's positions start after its padding's
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            positions -= table.padding_idx + 1
    adapter = getattr(model, "active_peft_config", None)
    positions -= getattr(adapter, "num_virtual_tokens", 0)  # a learned prompt comes before the text
    limits = [n for n in (positions, tokenizer.model_max_length) if 0 < n < UNLIMITED]
    return int(min(limits, default=if_unlimited))
