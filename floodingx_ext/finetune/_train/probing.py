"""What a run's probes read. Neither the batches nor the loss depend on the size of a pass."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from floodingx_ext._flooding import ShuffledRows
from floodingx_ext._runs import Batch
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
    return functools.partial(_mean_loss, job)


def _mean_loss(job: Job, batch: TextBatch) -> Tensor:
    classifier, texts, labels = job.classifier, batch["texts"], batch["labels"]
    longest, *others = (
        classifier.batch_of([texts[row] for row in rows], [labels[row] for row in rows])
        for rows in classifier.passes(texts, list(range(len(texts))), job.rows_per_pass)
    )

    def share_of(part: Batch) -> Tensor:
        return classifier.loss(part) * (len(part["labels"]) / len(texts))

    # Backward frees the last pass before it repeats another, so one is in memory at a time.
    repeated: list[Tensor] = [checkpoint(share_of, part, use_reentrant=False) for part in others]
    return sum(repeated) + share_of(longest)
