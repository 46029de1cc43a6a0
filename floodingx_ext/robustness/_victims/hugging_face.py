"""The scores of a Hugging Face classifier."""

import copy
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._runs import make_ready, token_limit, tokenized
from floodingx_ext._utils import to_device
from floodingx_ext.robustness._attacks.outcomes import Texts
from floodingx_ext.robustness._victims.linear_layers import quicken_linear_layers

_TOKENS_PER_BATCH = {"cpu": 1024}
_TOKENS_PER_BATCH_ON_A_GPU = 16384
_TEXT_THAT_TOKENIZERS_SPLIT_APART = "A GOOD Film, café and naïve: don't  pay $3.50! 中文"


class HuggingFaceScorer:
    has_scores = True

    def __init__(self, name: str, model: Any, tokenizer: Any, device: torch.device, is_saved: bool):
        config, self._name = model.config, name
        if config.num_labels < 2:
            raise ValueError(f"{name} has one output, but an attack needs a score for each class.")
        if getattr(config, "problem_type", None) in ("multi_label_classification", "regression"):
            raise ValueError(
                f"{name} is a model for {config.problem_type.replace('_', ' ')}, so its largest "
                "score is not its answer. Pass a function that gives one score for each class."
            )
        make_ready(model, tokenizer)
        self.model, self.tokenizer, self._is_saved = model.to(device).eval(), tokenizer, is_saved
        quicken_linear_layers(self.model)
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
    def traits(self) -> dict[str, Any]:
        """What else decides the answers of a saved model: its tokenizer, and its settings."""
        tokenizer = self.tokenizer
        ids = tokenizer(_TEXT_THAT_TOKENIZERS_SPLIT_APART, verbose=False)["input_ids"]
        files = [file.read_text() for file in sorted(Path(self._name).glob("*config.json"))]
        parts = {
            "tokenizer": [sorted(tokenizer.get_vocab().items()), tokenizer.truncation_side, ids],
            "settings": files or vars(self.model.config).get("_commit_hash"),
        }
        return {k: hashlib.sha256(json.dumps(own).encode()).hexdigest() for k, own in parts.items()}

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A model in memory has none, since its code may differ where its weights do not."""
        if not self._is_saved:
            return None
        digest = hashlib.sha256()
        for name, tensor in self.model.named_parameters():
            if ".original_module." not in name:  # the random head that an adapter's own replaces
                digest.update(tensor.detach().cpu().contiguous().numpy())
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
