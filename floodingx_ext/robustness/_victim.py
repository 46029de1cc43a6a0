"""The classifier under attack, and how the data's labels map onto its outputs."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from floodingx_ext._runs import ensure_padding, model_inputs, quiet_transformers, token_limit
from floodingx_ext.data import Examples, label_key, shown


class Victim:
    """What TextAttack calls. It sees the attacked text alone, so the other one cannot change."""

    def __init__(self, name: str, device: torch.device):
        import transformers

        quiet_transformers()
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
        except Exception as error:  # transformers, the hub and safetensors share no base class
            raise ValueError(f"The model {name} could not be loaded: {error}") from error
        if loading["missing_keys"]:
            raise ValueError(
                f"{name} is not a trained classifier: it has no {min(loading['missing_keys'])}. "
                "Fine-tune it with floodingx train."
            )
        if model.config.num_labels < 2:
            raise ValueError(f"{name} has one output, but an attack needs a score for each class.")
        ensure_padding(model, self.tokenizer)
        self.name, self.model = name, model.to(device).eval()
        self.classes = [str(label) for _, label in sorted(model.config.id2label.items())]
        self.max_length = token_limit(model.config, self.tokenizer)
        self._row: tuple[str, ...] = ("",)
        self._column = 0

    def face(self, row: tuple[str, ...], column: int) -> None:
        """From now on, each text takes the place of ``row[column]``."""
        self._row, self._column = row, column

    def __call__(self, texts: list[str]) -> Tensor:
        before, after = self._row[: self._column], self._row[self._column + 1 :]
        return self.logits([(*before, text, *after) for text in texts])

    @torch.no_grad()
    def logits(self, rows: Sequence[tuple[str, ...]]) -> Tensor:
        # TextAttack's own wrapper pads every query to the model's limit.
        inputs = model_inputs(self.model, self.tokenizer, rows, self.max_length)
        logits: Tensor = self.model(**inputs).logits.cpu()
        if not logits.isfinite().all():
            raise ValueError(f"{self.name} gives scores that are not finite.")
        return logits

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.model.parameters():
            digest.update(tensor.detach().cpu().contiguous().numpy())
        return digest.hexdigest()


def output_indices(
    examples: Examples, victim: Victim, label_map: Mapping[str, str], usual_order: Sequence[str]
) -> dict[str, int]:
    """Match labels to outputs by ``label_map``, by name, or else by number."""
    by_name = {label_key(label): index for index, label in enumerate(victim.classes)}
    by_number = {str(index): index for index in range(len(victim.classes))}
    mapped = {label_key(label): label_key(output) for label, output in label_map.items()}
    keys = {label: label_key(label) for label in examples.counts()}
    if unknown := mapped.keys() - keys.values():
        raise ValueError(f"--label-map names {shown(min(unknown))}, which {examples.source} lacks.")
    targets = {label: mapped.get(key, key) for label, key in keys.items()}
    # Numbers are positions only for a model whose own names are not numbers, such as 1 to 4.
    known = by_name if any(name.isdecimal() for name in by_name) else by_name | by_number
    if victim.classes == [f"LABEL_{index}" for index in range(len(usual_order))]:
        known |= {label_key(label): index for index, label in enumerate(usual_order)}
    for row, label in enumerate(examples.labels):
        if targets[label] not in known:
            raise ValueError(
                f"{examples.where(row)} has the label {shown(label)}, but the classes of "
                f"{victim.name} are {', '.join(map(shown, victim.classes[:20]))}. "
                "Match them with --label-map LABEL=CLASS."
            )
    return {label: known[target] for label, target in targets.items()}
