"""Carries a dataset's column past Trainer's filter and its collator, beside each batch."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from floodingx_ext._accordance import Label, read_labels
from floodingx_ext._monitor import BatchLabels
from floodingx_ext._utils import private, replaced

_KEY = "floodingx_ext.labels"
_MOST_BYTES = 256  # of a string label


def loader_with_column(trainer: Trainer, column: str, make_loader: Callable[[], Any]) -> Any:
    """Return the loader. Its collator sees the column only if it would without us."""
    private(trainer, "_set_signature_columns_if_needed")()
    kept = private(trainer, "_signature_columns")
    hides = trainer.args.remove_unused_columns and column not in kept
    collator = _Collator(trainer.data_collator, column, hides)
    with replaced(trainer, _signature_columns=[*kept, column], data_collator=collator):
        return make_loader()


@dataclasses.dataclass
class _Collator:
    collate: Callable[[Any], Any]
    column: str
    hides: bool

    def __call__(self, rows: Any) -> Any:
        values = [row[self.column] for row in rows if self._has_column(row)]
        if self.hides and values:
            rows = [{key: row[key] for key in row if key != self.column} for row in rows]
        batch = self.collate(rows)
        if values and isinstance(batch, MutableMapping) and self.column not in batch:
            if len(values) < len(rows):
                raise ValueError(f"labels is {self.column!r}, but only some rows have that column.")
            batch[_KEY] = _packed(read_labels(values, self.column))
        return batch

    def _has_column(self, row: Any) -> bool:
        return isinstance(row, Mapping) and self.column in row


def _packed(labels: list[Label]) -> Tensor:
    """Accelerate joins and cuts the batches of a stream, which takes tensors of equal width."""
    if not isinstance(labels[0], str):
        return torch.tensor(labels, device="cpu")
    texts = [str(label).encode() for label in labels]
    if len(longest := max(texts, key=len)) > _MOST_BYTES:
        raise ValueError(
            f"The label {longest.decode()[:40]!r}... has more than {_MOST_BYTES} bytes. Let labels "
            "name a column with each row's class, as a whole number or a short string."
        )
    padded = bytearray().join(text.ljust(_MOST_BYTES, b"\0") for text in texts)
    return torch.frombuffer(padded, dtype=torch.uint8).view(-1, _MOST_BYTES)


@dataclasses.dataclass
class _PackedLabels:
    packed: Tensor

    def tolist(self) -> list[Label]:
        values = self.packed.tolist()
        if self.packed.dim() == 1:
            return values
        return [bytes(row).rstrip(b"\0").decode() for row in values]


def take_column(batch: Any, column: str, step: int) -> _PackedLabels | BatchLabels:
    """Return the batch's labels, and remove what :func:`loader_with_column` has added to it."""
    if isinstance(batch, Mapping):
        if _KEY in batch and isinstance(batch, MutableMapping):
            return _PackedLabels(batch.pop(_KEY))
        if column not in batch:
            raise ValueError(
                f"labels is {column!r}, but the rows of train_dataset have no such column, and the "
                f"batches have only {', '.join(map(repr, batch))}. Check the name, and that no "
                "map, format or transform of the dataset drops the column."
            )
    return BatchLabels(batch, step, column)
