"""What the callbacks of Trainer and Lightning share."""

import dataclasses
import itertools
from typing import Any

from floodingx_ext._model import LabelField, label_field, labels_of
from floodingx_ext._monitor.monitor import AccordanceMonitor


@dataclasses.dataclass
class BatchLabels:
    """Labels that are read only on a measured step, since the batch is already on the device."""

    batch: Any
    number: int
    field: LabelField

    def tolist(self) -> Any:
        if self.field is None:  # a language model's own labels would make a class of every word
            return labels_of(self.batch, self.number)
        labels = label_field(self.batch, self.number, self.field)
        return labels.tolist() if hasattr(labels, "tolist") else labels


def for_loggers(monitor: AccordanceMonitor, beside_flooding: bool) -> dict[str, float]:
    """Flooding logs its probe as "accordance" too, and that is another quantity."""
    metrics, pairs = monitor.metrics(), monitor.class_pairs or {}
    metrics |= {f"pair/{a}/{b}": pairs[a][b] for a, b in itertools.combinations(pairs, 2)}
    metrics |= {f"norm/{label}": monitor.class_norms[label] for label in pairs}
    prefix = "monitor/" if beside_flooding else ""
    return {prefix + name: value for name, value in metrics.items()}
