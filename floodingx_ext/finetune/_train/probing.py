"""What a run's probes read. Neither the batches nor the loss depend on the size of a pass."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from floodingx_ext._flooding import ShuffledRows
from floodingx_ext.finetune._train.editing import edited
from floodingx_ext.finetune._train.job import Job

TextBatch = dict[str, list[Any]]  # not yet tokens, so that each pass is padded by itself


def probe_rows(job: Job) -> ShuffledRows:
    rows, seed = len(job.splits.train), job.schedule.seed("probe", job.processes.rank)
    size = min(job.rows_per_process, math.ceil(rows / job.settings.probe_batches))

    def collate(chosen: list[int]) -> TextBatch:
        """Accordance must speak of the texts that are trained on, so these are edited too."""
        examples = edited(job.splits.train.take(chosen), job.editor, seed + chosen[0])
        return {"texts": examples.texts, "labels": job.classifier.class_numbers(examples.labels)}

    return ShuffledRows(rows, size, seed, collate)


def probe_loss(job: Job) -> Callable[[TextBatch], Tensor]:
    classifier = job.classifier

    def mean_loss(batch: TextBatch) -> Tensor:
        texts, labels = batch["texts"], batch["labels"]

        def share_of(rows: list[int], is_kept: bool) -> Tensor:
            part = classifier.batch_of([texts[row] for row in rows], [labels[row] for row in rows])
            loss: Tensor = (
                classifier.loss(part)
                if is_kept
                else checkpoint(classifier.loss, part, use_reentrant=False)
            )
            return loss * (len(rows) / len(texts))

        longest, *others = classifier.passes(texts, list(range(len(texts))), job.rows_per_pass)
        # Backward frees the last pass before it repeats another, so one is in memory at a time.
        return sum(share_of(rows, False) for rows in others) + share_of(longest, True)

    return mean_loss
