"""A Hugging Face classifier from a folder, the hub, a LoRA adapter or memory, and its scores."""

import copy
import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._runs import load_tokenizer, make_ready, token_limit, tokenized
from floodingx_ext._utils import to_device
from floodingx_ext.robustness._outcomes import Texts

_HEAD = re.compile(r"\.(classifier|score|classifier\.out_proj)\.weight$")
_LEFT_FROM_PRETRAINING = re.compile(
    r"\.pooler\.|^(cls|lm_head)\.|position_ids$|attn\.(masked_)?bias$"
)
_TOKENS_PER_BATCH = {"cpu": 1024}
_TOKENS_PER_BATCH_ON_A_GPU = 16384


class HuggingFaceScorer:
    def __init__(self, name: str, model: Any, tokenizer: Any, device: torch.device, is_saved: bool):
        config = model.config
        if config.num_labels < 2:
            raise ValueError(f"{name} has one output, but an attack needs a score for each class.")
        if getattr(config, "problem_type", None) in ("multi_label_classification", "regression"):
            raise ValueError(
                f"{name} is a model for {config.problem_type.replace('_', ' ')}, so its largest "
                "score is not its answer. Pass a function that gives one score for each class."
            )
        make_ready(model, tokenizer)
        self.model, self.tokenizer, self._is_saved = model.to(device).eval(), tokenizer, is_saved
        self.classes = [str(label) for _, label in sorted(config.id2label.items())]
        self.max_length: int | None = token_limit(model, tokenizer)
        self._tokens_per_batch = _TOKENS_PER_BATCH.get(device.type, _TOKENS_PER_BATCH_ON_A_GPU)
        self._may_pad = False
        rows = [("a",), ("a film of the year, and then some more words",), ("the good, the bad",)]
        alone, self._may_pad = self(rows), True
        # Padding on the wrong side moves GPT-2's positions, and a model may ignore its mask.
        self._may_pad = bool((self(rows) - alone).abs().max() <= 1e-5 * alone.abs().max())

    @torch.no_grad()
    def __call__(self, rows: Sequence[Texts]) -> Tensor:
        """Run batches of like length, and rows with the same tokens only once."""
        encoded = tokenized(self.model, self.tokenizer, rows, self.max_length or 0, padding=False)
        keys = [tuple(map(tuple, row)) for row in zip(*encoded.values(), strict=True)]
        unique = sorted(dict.fromkeys(keys), key=lambda key: len(key[0]))
        logits = []
        for batch in self._batches(unique):
            inputs = dict(zip(encoded, zip(*batch, strict=True), strict=True))
            if len(batch[0][0]) < len(batch[-1][0]):
                inputs = self.tokenizer.pad({k: list(map(list, v)) for k, v in inputs.items()})
            device = self.model.device
            tensors = {name: to_device(torch.tensor(ids), device) for name, ids in inputs.items()}
            logits.append(self.model(**tensors).logits)
        places = {key: place for place, key in enumerate(unique)}
        return torch.cat(logits).float().cpu()[[places[key] for key in keys]]

    def _batches(self, by_length: Sequence[Any]) -> list[list[Any]]:
        batches: list[list[Any]] = []
        for length, rows in itertools.groupby(by_length, lambda row: len(row[0])):
            for number, row in enumerate(rows):
                is_full = not batches or length * (len(batches[-1]) + 1) > self._tokens_per_batch
                if is_full or (number == 0 and not self._may_pad):
                    batches.append([])
                batches[-1].append(row)
        return batches

    def reach(self, texts: Texts) -> list[int]:
        """Return for each text how many characters the model sees, to the end of a word."""
        ends = list(map(len, texts))
        if self.tokenizer.is_fast and self.tokenizer.truncation_side == "right":
            found = self.tokenizer(*texts, truncation=True, max_length=self.max_length).encodings[0]
            for column, text in enumerate(texts if len(found.ids) == self.max_length else ()):
                own = zip(found.offsets, found.sequence_ids, strict=True)
                last = max((end for (_, end), owner in own if owner == column), default=0)
                ends[column] = last + len(re.split(r"\s", text[last:], maxsplit=1)[0])
        return ends

    @functools.cached_property
    def fingerprint(self) -> str | None:
        digest = hashlib.sha256()
        for tensor in self.model.parameters():
            digest.update(tensor.detach().cpu().contiguous().numpy())
        if not self._is_saved:  # its own code, such as a temperature, may change its scores
            digest.update(str([f"{x:.3g}" for x in self([("a",)])[0].tolist()]).encode())
        return digest.hexdigest()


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


def _load_whole(name: str) -> tuple[Any, Any, list[str]]:
    import transformers

    model, loading = _load_weights(name)
    unused = sorted(k for k in loading["unexpected_keys"] if not _LEFT_FROM_PRETRAINING.search(k))
    own = [c for c in model.config.architectures or () if not hasattr(transformers, c)]
    if (unused or own) and not loading["missing_keys"]:
        cause = f"no use for its weights {', '.join(unused[:5])}" if unused else "not its code"
        raise ValueError(
            f"it was saved by the class {(own or ['of its own'])[0]}, and {type(model).__name__} "
            f"has {cause}. Load it with its own class, and pass it to attack or compare in Python."
        )
    return model, load_tokenizer(name), list(loading["missing_keys"])


def _load_weights(name: str, **options: Any) -> Any:
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **options
    )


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
    model, loading = _load_weights(base, config=config, ignore_mismatched_sizes=True)
    tokenizer = load_tokenizer(name if has_own["tokenizer_config.json"] else base)
    missing = [k for k in loading["missing_keys"] if not any(w.endswith(f".{k}") for w in weights)]
    return peft.PeftModel.from_pretrained(model, name), tokenizer, missing
