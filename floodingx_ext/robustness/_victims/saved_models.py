"""Loads a Hugging Face classifier from a folder, the hub or an adapter, as it was saved."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from floodingx_ext._runs import load_tokenizer, load_weights

_HEAD = re.compile(r"\.(classifier|score|classifier\.out_proj)\.weight$")
_LEFT_FROM_PRETRAINING = re.compile(
    r"\.pooler\.|^(cls|lm_head)\.|position_ids$|attn\.(masked_)?bias$"
)
_WRAPPERS_OF_PEFT = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_SAVE_EMBEDDINGS = "Save the adapter with save_embedding_layers=True, and its tokenizer beside it."


def load_saved(name: str) -> tuple[Any, Any]:
    import transformers

    try:
        is_adapter = transformers.utils.find_adapter_config_file(name) is not None
        model, tokenizer, missing = (_load_adapter if is_adapter else _load_whole)(name)
    except Exception as error:  # transformers, peft, the hub and safetensors share no base class
        raise ValueError(f"The model {name} could not be loaded: {error}") from error
    if missing and _has_file(name, "model_head.pkl"):
        raise ValueError(
            f"{name} is a SetFit model, whose head is a pickle that only SetFit loads. In Python, "
            f"pass SetFitModel.from_pretrained({name!r}).predict_proba to attack or compare."
        )
    if missing:
        advice = (
            "Fine-tune it with floodingx train. If code of your own turns its output into classes, "
            "pass that as a function to attack or compare in Python."
        )
        if is_adapter:
            advice = 'Train the adapter with task_type="SEQ_CLS", so that it saves the head too.'
        raise ValueError(f"{name} is not a trained classifier: it has no {min(missing)}. {advice}")
    return model, tokenizer


def _has_file(name: str, file: str) -> bool:
    """Look in a folder, or in a repository on the hub."""
    import transformers

    return bool(transformers.utils.has_file(name, file))


def _load_whole(name: str) -> tuple[Any, Any, list[str]]:
    import transformers

    model, unused, made_up = load_weights(name)
    unused = [key for key in unused if not _LEFT_FROM_PRETRAINING.search(key)]
    own = [c for c in model.config.architectures or () if not hasattr(transformers, c)]
    if (unused or own) and not made_up:
        cause = f"no use for its weights {', '.join(unused[:5])}" if unused else "not its code"
        raise ValueError(
            f"it was saved by the class {(own or ['of its own'])[0]}, and {type(model).__name__} "
            f"has {cause}. Load it with its own class, and pass it to attack or compare in Python."
        )
    return model, load_tokenizer(name), made_up


def _load_adapter(name: str) -> tuple[Any, Any, list[str]]:
    import peft
    import transformers

    base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    saved = peft.load_peft_weights(name, device="cpu")
    weights = {_WRAPPERS_OF_PEFT.sub("", key): weight for key, weight in saved.items()}
    has_own = {file: _has_file(name, file) for file in ("config.json", "tokenizer_config.json")}
    config = transformers.AutoConfig.from_pretrained(name if has_own["config.json"] else base)
    for key, weight in weights.items():  # an adapter's settings leave out the number of classes
        if _HEAD.search(key) and len(weight) != config.num_labels:
            config.num_labels = len(weight)
    model, _, made_up = load_weights(base, config=config, ignore_mismatched_sizes=True)
    tokenizer = load_tokenizer(name if has_own["tokenizer_config.json"] else base)
    _fit_embeddings(model, weights, base, tokenizer if has_own["tokenizer_config.json"] else None)
    missing = [key for key in made_up if not any(own.endswith(f".{key}") for own in weights)]
    if f"{_name_of_embeddings(model)}.weight" in missing:
        raise ValueError(f"it lacks the embeddings that its config.json needs. {_SAVE_EMBEDDINGS}")
    return peft.PeftModel.from_pretrained(model, name), tokenizer, missing


def _name_of_embeddings(model: Any) -> str:
    table = model.get_input_embeddings()
    return next(str(name) for name, module in model.named_modules() if module is table)


def _fit_embeddings(
    model: Any, weights: Mapping[str, Tensor], base: str, own_tokenizer: Any
) -> None:
    """Give the base model as many embeddings as it had when the adapter was trained."""
    name, rows = _name_of_embeddings(model), model.get_input_embeddings().num_embeddings
    saved = (len(weight) for key, weight in weights.items() if key.endswith(f".{name}.weight"))
    trained_rows = next(saved, rows)
    if own_tokenizer is None and trained_rows != rows:
        raise ValueError(
            f"it has {trained_rows} embeddings and its base model has {rows}, but the tokenizer "
            "that goes with them is missing. Save that beside the adapter."
        )
    tokens = 0 if own_tokenizer is None else len(own_tokenizer)
    # Some base models have tokens without embeddings themselves, such as one for images.
    if tokens > trained_rows and tokens > len(load_tokenizer(base)):
        raise ValueError(f"it has no embeddings for its added tokens. {_SAVE_EMBEDDINGS}")
    if trained_rows != rows:
        model.resize_token_embeddings(trained_rows, mean_resizing=False)  # the adapter fills them
