"""Gets a trained classifier from a folder, the hub, a LoRA adapter or memory."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch

from floodingx_ext.finetune import StoredRun

_HEAD = re.compile(r"\.(classifier|score|classifier\.out_proj)\.weight$")


def is_saved(model: Any) -> bool:
    return isinstance(model, (str, os.PathLike))


def check_model_source(model: Any, tokenizer: Any) -> None:
    """Refuse what can be refused without loading anything."""
    if is_saved(model):
        if (run := StoredRun(Path(model))).is_run() and not run.is_finished():
            raise ValueError(
                f"{run.path} holds a training run that has not finished, and so no model yet. "
                "The command that started the run resumes it."
            )
    elif not (isinstance(model, torch.nn.Module) and hasattr(model, "config")):
        raise TypeError(
            f"The model is a {type(model).__name__}, but must be a Hugging Face classifier, or the "
            "name or folder of one."
        )
    elif tokenizer is None:
        raise ValueError("A model in memory needs its tokenizer. Pass tokenizer.")


def copy_of(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    """The attack changes the mode, the device and the padding, which the user's objects keep."""
    from accelerate.hooks import remove_hook_from_submodules
    from accelerate.utils import extract_model_from_parallel

    own = copy.deepcopy(extract_model_from_parallel(model, keep_torch_compile=False))
    # On the copy, since this strips the autocast that Accelerate wrapped around forward.
    own = extract_model_from_parallel(own, keep_fp32_wrapper=False)
    remove_hook_from_submodules(own)  # those of device_map send the inputs to the old devices
    return own.float(), copy.deepcopy(tokenizer)


def load_saved(name: str) -> tuple[Any, Any]:
    import transformers

    try:
        is_adapter = transformers.utils.find_adapter_config_file(name) is not None
        model, tokenizer, missing = (_load_adapter if is_adapter else _load_whole)(name)
    except Exception as error:  # transformers, peft, the hub and safetensors share no base class
        raise ValueError(f"The model {name} could not be loaded: {error}") from error
    if missing:
        advice = "Fine-tune it with floodingx train."
        if is_adapter:
            advice = 'Train the adapter with task_type="SEQ_CLS", so that it saves the head too.'
        raise ValueError(f"{name} is not a trained classifier: it has no {min(missing)}. {advice}")
    return model, tokenizer


def _load_whole(name: str, **options: Any) -> tuple[Any, Any, list[str]]:
    import transformers

    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **options
    )
    return model, transformers.AutoTokenizer.from_pretrained(name), list(loading["missing_keys"])


def _load_adapter(name: str) -> tuple[Any, Any, list[str]]:
    import peft
    import transformers

    base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    weights = peft.load_peft_weights(name, device="cpu")
    has_own = {
        file: Path(name, file).is_file() for file in ("config.json", "tokenizer_config.json")
    }
    config = transformers.AutoConfig.from_pretrained(name if has_own["config.json"] else base)
    for key, weight in weights.items():  # an adapter's settings leave out the number of classes
        if _HEAD.search(key) and len(weight) != config.num_labels:
            config.num_labels = len(weight)
    model, tokenizer, missing = _load_whole(base, config=config, ignore_mismatched_sizes=True)
    if has_own["tokenizer_config.json"]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    missing = [key for key in missing if not any(saved.endswith(f".{key}") for saved in weights)]
    return peft.PeftModel.from_pretrained(model, name), tokenizer, missing
