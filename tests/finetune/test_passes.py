"""``--micro-batch-size`` changes the memory and the padding of a run, and none of its figures."""

import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F

from floodingx_ext import probe_accordance
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS
from floodingx_ext.finetune._train.probing import probe_loss, probe_rows
from tests.finetune.helpers import job_for, log_of, write_rows


def masks_of(job):
    masks = []
    job.classifier.model.register_forward_pre_hook(
        lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True
    )
    return masks


def test_the_passes_of_a_step_hold_rows_of_like_length_with_the_longest_first(small_model):
    job = job_for(small_model, "plain", rows=8, micro_batch_size=3)
    masks = masks_of(job)
    Learner(job, METHODS["plain"]).step()
    lengths = [len(job.classifier.tokenizer(*pair).input_ids) for pair in job.splits.train.texts]
    lengths.sort(reverse=True)
    assert torch.cat([mask.sum(1) for mask in masks]).tolist() == lengths
    assert [mask.shape for mask in masks] == [(3, lengths[0]), (3, lengths[3]), (2, lengths[6])]


@pytest.mark.parametrize(
    ("size", "precision", "error"),
    [(None, "fp32", 1e-5), (1, "fp32", 1e-5), (3, "fp32", 1e-5), (3, "fp16", 0.01)],
)
def test_a_reading_is_that_of_whole_batches(small_model, size, precision, error):
    job = job_for(small_model, "flooding-x", 64, micro_batch_size=size, precision=precision)
    batches, masks = list(probe_rows(job)), masks_of(job)
    found = probe_accordance(job.classifier.model, probe_loss(job), batches).accordance
    assert [len(batch["texts"]) for batch in batches] == [8] * 8
    assert max(map(len, masks)) <= (size or 8)

    model, cells = job.classifier.model.double().eval(), {}
    for (number, batch), label in itertools.product(enumerate(batches), (0, 1)):
        if texts := [t for t, own in zip(*batch.values(), strict=True) if own == label]:
            inputs = job.classifier.tokenizer(texts, padding=True, return_tensors="pt")
            loss = model(**inputs, labels=torch.full((len(texts),), label)).loss
            gradient = torch.autograd.grad(loss, list(model.parameters()))
            cells[number, label] = torch.cat([part.flatten() for part in gradient])
    pairs = [(a, b) for a, b in itertools.combinations(cells, 2) if a[0] != b[0] and a[1] != b[1]]
    cosines = [F.cosine_similarity(cells[a], cells[b], 0).item() for a, b in pairs]
    assert found == pytest.approx(sum(cosines) / len(cosines), abs=error)


def test_a_probe_holds_the_activations_of_one_pass_at_a_time(small_model):
    job = job_for(small_model, "flooding-x", 64, micro_batch_size=2)
    activations, alive = [], []

    def note(_, inputs):
        activations.append(weakref.ref(inputs[0].untyped_storage()))
        alive.append(sum(storage() is not None for storage in activations))

    job.classifier.model.bert.encoder.layer[0].output.dense.register_forward_pre_hook(note)
    loss = probe_loss(job)(next(iter(probe_rows(job))))
    loss.backward()
    assert alive == [1] * 7  # four passes, of which three are repeated


@pytest.mark.parametrize("command", ["find-level", "train"])
def test_the_readings_of_a_run_stay_the_same(floodingx, model_without_dropout, tmp_path, command):
    flags = [command, "--file", write_rows(tmp_path / "rows.csv", 72), "--device=cpu"]
    flags += ["--model", model_without_dropout, "--batch-size=8", "--epochs=1", "--probe-every=3"]
    floodingx(*flags, "--output", tmp_path / "whole")
    floodingx(*flags, "--output", tmp_path / "cut", "--micro-batch-size=3")
    whole, cut = (
        [event["accordance"] for event in log_of(tmp_path / name) if event["event"] == "reading"]
        for name in ("whole", "cut")
    )
    assert len(whole) >= 2
    assert cut == pytest.approx(whole, abs=1e-4)
