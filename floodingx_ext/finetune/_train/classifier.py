"""A Hugging Face classifier with its tokenizer, as the training methods need it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from floodingx_ext._runs import (
    DEFAULT_LENGTH,
    UNLIMITED,
    Batch,
    load_tokenizer,
    load_weights,
    make_ready,
    model_inputs,
    token_limit,
    tokenized,
)
from floodingx_ext._utils import to_device
from floodingx_ext.data import Examples, label_key
from floodingx_ext.finetune._train.schedule import cut_rows
from floodingx_ext.finetune._train.settings import PRECISIONS, Settings

_ROWS_PER_TOKENIZER_CALL = 1000


class Classifier:
    def __init__(self, model: Any, tokenizer: Any, settings: Settings, device: torch.device):
        self.model, self.tokenizer, self.device = model.to(device), tokenizer, device
        self.max_length = _max_length(model, tokenizer, settings)
        self._dtype = PRECISIONS[settings.precision]
        self.scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def encode(self, examples: Examples, rows: Sequence[int]) -> Batch:
        chosen = examples.take(rows)
        return self.batch_of(chosen.texts, self.class_numbers(chosen.labels))

    def class_numbers(self, labels: Sequence[str]) -> list[int]:
        return [self.model.config.label2id[label] for label in labels]

    def batch_of(self, texts: Sequence[Sequence[str]], labels: list[int]) -> Batch:
        inputs = model_inputs(self.model, self.tokenizer, texts, self.max_length)
        return {**inputs, "labels": to_device(torch.tensor(labels), self.device)}

    def passes(self, texts: Sequence[Sequence[str]], rows: list[int], size: int) -> list[list[int]]:
        """Cut ``rows`` into passes of like length, which need less padding, the longest first."""
        if len(rows) > size:
            lengths = self.lengths([texts[row] for row in rows], self.max_length)
            rows = sorted(rows, key=dict(zip(rows, lengths, strict=True)).__getitem__, reverse=True)
        return cut_rows(rows, size)

    def forward(self, batch: Batch, perturbation: Tensor | None = None, **options: bool) -> Any:
        """Run the model, with ``perturbation`` added to the word embeddings."""
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        is_mixed = self._dtype != torch.float32
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, self._dtype, enabled=is_mixed))
            if perturbation is not None:
                stack.enter_context(self._perturbed(batch["input_ids"], perturbation))
            return self.model(**inputs, **options)

    def loss(self, batch: Batch, perturbation: Tensor | None = None) -> Tensor:
        return F.cross_entropy(self.forward(batch, perturbation).logits.float(), batch["labels"])

    @property
    def word_embeddings(self) -> Tensor:
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight

    @contextlib.contextmanager
    def _perturbed(self, token_ids: Tensor, perturbation: Tensor) -> Iterator[None]:
        # A hook, not inputs_embeds: without the ids GPT-2 reads its class from a padding token,
        # RoBERTa numbers its positions differently, and BART refuses.
        pending = [perturbation]

        def add(_: object, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if pending and _are_equal(inputs[0], token_ids):
                return output + pending.pop()
            if pending and _are_equal(inputs[0], token_ids.T):  # XLNet puts the batch second
                return output + pending.pop().transpose(0, 1)
            return output

        table = self.word_embeddings
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                if isinstance(module, torch.nn.Embedding) and module.weight is table:
                    stack.enter_context(module.register_forward_hook(add))
            yield
        if pending:
            raise ValueError(
                f"{type(self.model).__name__} does not look up its word embeddings token by token, "
                "so they cannot be perturbed. Use plain, flooding or flooding-x."
            )

    @torch.no_grad()
    def score(self, examples: Examples, rows: list[int], batch_size: int) -> tuple[float, float]:
        """Return the summed loss and the number of right answers, with dropout off."""
        sums = torch.zeros(2, dtype=torch.float64)
        was_training = self.model.training
        self.model.eval()
        for chosen in self.passes(examples.texts, rows, batch_size):
            batch = self.encode(examples, chosen)
            logits, labels = self.forward(batch).logits.float().cpu(), batch["labels"].cpu()
            sums[0] += F.cross_entropy(logits, labels, reduction="sum")
            sums[1] += (logits.argmax(1) == labels).sum()
        self.model.train(was_training)
        return sums[0].item(), sums[1].item()

    def lengths(self, texts: Sequence[Sequence[str]], limit: int) -> list[int]:
        """Return each row's number of tokens, up to ``limit``."""
        lengths: list[int] = []
        for start in range(0, len(texts), _ROWS_PER_TOKENIZER_CALL):
            rows = texts[start : start + _ROWS_PER_TOKENIZER_CALL]
            encoded = tokenized(self.model, self.tokenizer, rows, limit, padding=False)
            lengths += map(len, encoded["input_ids"])
        return lengths

    def truncated_share(self, examples: Examples) -> float:
        """Estimate the share of rows that are cut short, from about 500 of them."""
        lengths = self.lengths(examples.texts[:: len(examples) // 500 + 1], self.max_length + 1)
        return sum(length > self.max_length for length in lengths) / len(lengths)


def _are_equal(ids: Tensor, others: Tensor) -> bool:
    """Comparing the values waits for the device, and a view of the same memory needs none."""
    places = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in (ids, others)]
    return places[0] == places[1] or torch.equal(ids, others)


def load_classifier(settings: Settings, classes: list[str], device: torch.device) -> Classifier:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(settings.model)
        config.id2label = dict(enumerate(_in_head_order(classes, config)))
        config.label2id = {label: index for index, label in config.id2label.items()}
        config.problem_type = "single_label_classification"
        tokenizer = load_tokenizer(settings.model)
        model, _, made_up = load_weights(
            settings.model, config=config, ignore_mismatched_sizes=True
        )
    except Exception as error:  # transformers, the hub and safetensors share no base class
        raise ValueError(f"--model {settings.model} could not be loaded: {error}") from error
    # Only the head may be new, and the pooler, which a masked language model lacks.
    prefix = f"{model.base_model_prefix}."
    if body := [name for name in made_up if name.startswith(prefix) and ".pooler." not in name]:
        raise ValueError(
            f"--model {settings.model} has no fitting weights for {min(body)} and {len(body) - 1} "
            "more, so they would start at random. Check its config.json, and that its weights' "
            "names have no prefix such as _orig_mod., which torch.compile adds."
        )
    make_ready(model, tokenizer)
    return Classifier(model.train(), tokenizer, settings, device)


def _in_head_order(classes: list[str], config: Any) -> list[str]:
    """Keep the order of a head that was already trained on these classes."""
    ours = {label_key(label): label for label in classes}
    theirs = [label_key(str(label)) for _, label in sorted(config.id2label.items())]
    return [ours[label] for label in theirs] if sorted(theirs) == sorted(ours) else classes


def _max_length(model: Any, tokenizer: Any, settings: Settings) -> int:
    limit = token_limit(model, tokenizer, UNLIMITED)
    least = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if settings.max_length is None:
        return min(limit, DEFAULT_LENGTH)
    if not least <= settings.max_length <= limit:
        raise ValueError(
            f"--max-length is {settings.max_length}, but {settings.model} takes {least} to "
            f"{limit} tokens."
        )
    return settings.max_length
