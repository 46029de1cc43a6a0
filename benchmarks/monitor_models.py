"""The models of the monitor's benchmark, with random weights, and a batch for each.

They run without dropout, which would slow the plain step and so flatter the other ways.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

Made = tuple[Any, dict[str, Tensor]]

_DECODER = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 4000,
    "pad_token_id": 0,
    "eos_token_id": 0,
    "use_cache": False,
}


def _bert(rows: int, length: int, classes: int, **sizes: int) -> Made:
    config = transformers.BertConfig(num_labels=classes, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    return model, {"input_ids": torch.randint(config.vocab_size, (rows, length))}


def _decoder(family: str, rows: int, length: int, _: int, **options: Any) -> Made:
    config = getattr(transformers, f"{family}Config")(**_DECODER, **options)
    model = getattr(transformers, f"{family}ForCausalLM")(config).train()
    return model, {"input_ids": torch.randint(1, config.vocab_size, (rows, length))}


def _adapted(rows: int, length: int, classes: int, is_quantised: bool) -> Made:
    import peft

    model, inputs = _decoder("Llama", rows, length, classes)
    if is_quantised:
        import bitsandbytes

        for name, layer in [*model.model.named_modules()]:
            if isinstance(layer, torch.nn.Linear):
                sizes = layer.in_features, layer.out_features
                quantised = bitsandbytes.nn.Linear4bit(*sizes, bias=False, quant_type="nf4")
                model.model.set_submodule(name, quantised.to("cpu"))
        model.is_loaded_in_4bit = True
    config = peft.LoraConfig(
        r=8, target_modules="all-linear", init_lora_weights=False, use_dora=not is_quantised
    )
    return peft.get_peft_model(model, config), inputs


def _resnet(
    rows: int, side: int, classes: int, trains: bool = False, layout: Any = torch.contiguous_format
) -> Made:
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(num_labels=classes, **sizes)
    model = transformers.ResNetForImageClassification(config).train(trains).to(memory_format=layout)
    return model, {"pixel_values": torch.randn(rows, 3, side, side).to(memory_format=layout)}


def _swin(rows: int, side: int, classes: int) -> Made:
    sizes = {"depths": [2, 2, 2], "num_heads": [3, 6, 12], "image_size": side}
    config = transformers.SwinConfig(num_labels=classes, **sizes)
    model = transformers.SwinForImageClassification(config).eval()
    return model, {"pixel_values": torch.randn(rows, 3, side, side)}


MODELS: dict[str, Callable[[int, int, int], Made]] = {
    "bert6": functools.partial(_bert, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "bert-base": _bert,
    "narrow": functools.partial(_bert, hidden_size=12, intermediate_size=12, vocab_size=100),
    "llama": functools.partial(_decoder, "Llama"),
    "qwen3": functools.partial(_decoder, "Qwen3"),
    "gemma2": functools.partial(_decoder, "Gemma2"),
    "phi3": functools.partial(_decoder, "Phi3"),
    "mixtral": functools.partial(_decoder, "Mixtral", output_router_logits=True),
    "llama-dora": functools.partial(_adapted, is_quantised=False),
    "llama-qlora": functools.partial(_adapted, is_quantised=True),
    "resnet18": _resnet,
    "channels-last": functools.partial(_resnet, layout=torch.channels_last),
    "batch-norm": functools.partial(_resnet, trains=True),
    "swin": _swin,
}
