"""What a run works with."""

import dataclasses

from floodingx_ext._edits import Editor
from floodingx_ext._flooding import Threshold, rule_threshold
from floodingx_ext._runs import Processes
from floodingx_ext.data import Examples, Splits
from floodingx_ext.finetune._train.classifier import Classifier
from floodingx_ext.finetune._train.editing import edited
from floodingx_ext.finetune._train.schedule import Schedule
from floodingx_ext.finetune._train.settings import Settings


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
    splits: Splits
    schedule: Schedule
    classifier: Classifier
    processes: Processes
    editor: Editor | None

    @property
    def rows_per_process(self) -> int:
        return -(-self.settings.batch_size // self.processes.size)

    @property
    def rows_per_pass(self) -> int:
        """The most rows that this process puts through the model at once."""
        return min(self.rows_per_process, self.settings.micro_batch_size or self.rows_per_process)

    @property
    def threshold(self) -> Threshold:
        return rule_threshold(self.settings.rule, len(self.splits.classes))

    def begin_epoch(self, epoch: int) -> Examples:
        """Return the training rows as this epoch sees them."""
        examples = edited(self.splits.train, self.editor, self.schedule.seed("edits", epoch))
        # Edits change the lengths, since a typo splits a word into several tokens.
        if self.settings.group_by_length and (self.editor or self.schedule.lengths is None):
            limit = self.classifier.max_length
            self.schedule.lengths = self.classifier.lengths(examples.texts, limit)
        return examples

    def validate(self) -> dict[str, float]:
        examples = self.splits.validation
        rows = self.processes.share(list(range(len(examples))))
        loss, right = self.processes.total(
            *self.classifier.score(examples, rows, self.rows_per_pass)
        )
        return {"validation_loss": loss / len(examples), "accuracy": right / len(examples)}
