"""The classifier under attack, and how the data's labels map onto its outputs."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from floodingx_ext._runs import make_ready, model_inputs, token_limit
from floodingx_ext.data import Examples, label_key, shown
from floodingx_ext.robustness._loading import check_model_source, copy_of, is_saved, load_saved

_BATCH = 16
_REMEMBERED_BATCHES = 2**17


class Victim:
    """What TextAttack calls. It sees the attacked text alone, so the other one cannot change."""

    def __init__(self, source: Any, device: torch.device, tokenizer: Any = None):
        check_model_source(source, tokenizer)
        self._is_saved = is_saved(source)
        self.name = os.fspath(source) if self._is_saved else type(source).__name__
        model, self.tokenizer = (
            load_saved(self.name) if self._is_saved else copy_of(source, tokenizer)
        )
        if model.config.num_labels < 2:
            raise ValueError(
                f"{self.name} has one output, but an attack needs a score for each class."
            )
        make_ready(model, self.tokenizer)
        self.model = model.to(device).eval()
        self.classes = [str(label) for _, label in sorted(model.config.id2label.items())]
        self.max_length = token_limit(model.config, self.tokenizer)
        self.warnings_given: set[str] = set()
        self._row: tuple[str, ...] = ("",)
        self._column: int | None = 0
        self._known: dict[bytes, Tensor] = {}

    def set_row(self, row: tuple[str, ...], column: int | None) -> None:
        """From now on, each text takes the place of ``row[column]``, or each pair that of all."""
        self._row, self._column = row, column

    def __call__(self, texts: list[Any]) -> Tensor:
        if self._column is None:
            return self.logits(texts)
        before, after = self._row[: self._column], self._row[self._column + 1 :]
        return self.logits([(*before, text, *after) for text in texts])

    @torch.no_grad()
    def logits(self, rows: Sequence[tuple[str, ...]]) -> Tensor:
        # An attack by margin mostly repeats its twin's queries. Whole batches are remembered,
        # because a row's last digits depend on its padding.
        key = hashlib.sha256(ascii(rows).encode()).digest()
        if key not in self._known:
            # TextAttack's own wrapper pads every query to the model's limit.
            inputs = model_inputs(self.model, self.tokenizer, rows, self.max_length)
            logits = self.model(**inputs).logits.cpu()
            if not logits.isfinite().all():
                raise ValueError(f"{self.name} gives scores that are not finite.")
            if len(self._known) >= _REMEMBERED_BATCHES:
                self._known.clear()
            self._known[key] = logits
        return self._known[key].clone()

    def logits_of_many(self, rows: Sequence[tuple[str, ...]]) -> Tensor:
        """Run batches of like length, and return the logits in the order of ``rows``."""
        logits = torch.empty(len(rows), len(self.classes))
        order = sorted(range(len(rows)), key=lambda row: sum(map(len, rows[row])))
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            logits[batch] = self.logits([rows[row] for row in batch])
        return logits

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.model.parameters():
            digest.update(tensor.detach().cpu().contiguous().numpy())
        if not self._is_saved:  # its own code, such as a temperature, may change its scores
            digest.update(str([f"{x:.3g}" for x in self.logits([("a",)])[0].tolist()]).encode())
        return digest.hexdigest()


def output_indices(
    examples: Examples, victim: Victim, label_map: Mapping[str, str], usual_order: Sequence[str]
) -> dict[str, int]:
    """Match labels to outputs by ``label_map``, by name, or else by number."""
    by_name = {label_key(label): index for index, label in enumerate(victim.classes)}
    by_number = {str(index): index for index in range(len(victim.classes))}
    mapped = {label_key(label): label_key(output) for label, output in label_map.items()}
    keys = {label: examples.spellings(label) for label in examples.counts()}
    if unknown := mapped.keys() - {key for own in keys.values() for key in own}:
        raise ValueError(f"--label-map names {shown(min(unknown))}, which {examples.source} lacks.")
    # Numbers are positions only for a model whose own names are not numbers, such as 1 to 4.
    known = by_name if any(name.isdecimal() for name in by_name) else by_name | by_number
    if victim.classes == [f"LABEL_{index}" for index in range(len(usual_order))]:
        known |= {label_key(label): index for index, label in enumerate(usual_order)}
    targets = {
        label: next((mapped[key] for key in own if key in mapped), None)
        or next((key for key in own if key in known), own[0])
        for label, own in keys.items()
    }
    for row, label in enumerate(examples.labels):
        if targets[label] not in known:
            raise ValueError(
                f"{examples.where(row)} has the label {shown(label)}, but the classes of "
                f"{victim.name} are {', '.join(map(shown, victim.classes[:20]))}. "
                "Match them with --label-map LABEL=CLASS."
            )
    return {label: known[target] for label, target in targets.items()}
