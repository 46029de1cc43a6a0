"""The models that an attack consults besides its victim. Both remember what they have seen."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
import transformers
from lru import LRU
from torch import Tensor

from floodingx_ext._runs import model_inputs, token_limit
from floodingx_ext.robustness._victims.linear_layers import quicken_linear_layers

Encode = Callable[[list[str]], Tensor]

_BATCH = 32
_ENCODER_TOKENS = 256  # the length that sentence-transformers gives MiniLM


def remembering(encode: Encode) -> Encode:
    """TextAttack asks for the unchanged text again with every candidate."""
    known: LRU[str, Tensor] = LRU(2**16)

    def encode_once(texts: list[str]) -> Tensor:
        found = {text: known[text] for text in texts if text in known}
        new = [text for text in dict.fromkeys(texts) if text not in found]
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            for text, vector in zip(batch, encode(batch), strict=True):
                found[text] = known[text] = vector
        return torch.stack([found[text] for text in texts])

    return encode_once


def mean_pooled_encoder(name: str, device: torch.device) -> Encode:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).to(device).eval()
    quicken_linear_layers(model)
    length = min(_ENCODER_TOKENS, token_limit(model, tokenizer))

    @torch.no_grad()
    def encode(texts: list[str]) -> Tensor:
        inputs = model_inputs(model, tokenizer, [(text,) for text in texts], length)
        mask = inputs["attention_mask"].unsqueeze(2)
        pooled: Tensor = (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        return pooled.cpu()

    return encode


def universal_sentence_encoder(location: str) -> Encode:
    import tensorflow
    import tensorflow_hub

    with contextlib.suppress(RuntimeError):  # too late, if the caller has used TensorFlow already
        tensorflow.config.set_visible_devices([], "GPU")  # or it takes all of the GPU's memory
    model = tensorflow_hub.load(location)

    def encode(texts: list[str]) -> Tensor:
        output = model(texts)
        return torch.tensor((output["outputs"] if isinstance(output, dict) else output).numpy())

    encode(["A first call shows now whether it runs."])
    return encode


class MaskedLM:
    def __init__(self, name: str, device: torch.device):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model, loading = transformers.AutoModelForMaskedLM.from_pretrained(
            name, output_loading_info=True
        )
        if loading["missing_keys"]:
            raise ValueError("it has no trained head for masked words")
        if model.config.model_type not in ("bert", "distilbert"):
            raise ValueError("the attack needs a BERT or DistilBERT, for their word pieces")
        self._model = model.to(device).eval()
        quicken_linear_layers(self._model)
        self._length = token_limit(model, self.tokenizer)
        self.best_tokens = functools.lru_cache(2**12)(self._best_tokens)

    def token_ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, truncation=True, max_length=self._length)
        return ids

    @torch.no_grad()
    def _best_tokens(self, text: str, count: int) -> Sequence[Tensor]:
        """Return the likeliest token ids at each position of the unmasked text."""
        ids = torch.tensor([self.token_ids(text)], device=self._model.device)
        logits = self._model(ids).logits[0]
        best: Sequence[Tensor] = logits.topk(min(count, logits.shape[1])).indices.cpu()
        return best
