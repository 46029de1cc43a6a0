"""Training with ``--edits``."""

import collections

import pytest
import torch

from floodingx_ext.finetune import train
from floodingx_ext.finetune._train import SEARCH, TRAINING_METHODS, TWO_RUNS
from floodingx_ext.finetune._train import classifier as _classifier
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS
from tests.finetune.helpers import assert_same_run, job_for, log_of, make_rows
from tests.finetune.test_resume import Killed, at_call, die, run  # noqa: F401
from tests.robustness.stand_ins import write_wordnet

# ruff: noqa: F811


@pytest.fixture
def edits(tmp_path):
    write_wordnet(tmp_path / "wordnet")
    return ["--edits=0.5", f"--wordnet={tmp_path / 'wordnet'}"]


@pytest.mark.parametrize("method", [*TRAINING_METHODS, SEARCH])
def test_every_method_trains_on_edits_and_resumes_bit_for_bit(run, edits, tmp_path, method):
    flags = ["--checkpoint-every=3", "--group-by-length"]
    flags += ["--epochs=12", "--probe-batches=3"] * (method == TWO_RUNS)
    run("unedited", *flags, *["--edits=1e-9"] * (method == "consistency"), method=method)
    run("whole", *flags, *edits, method=method)
    with at_call(Learner, "step", 8, die), pytest.raises(Killed):
        run("broken", *flags, *edits, method=method)
    run("broken", *flags, *edits, method=method)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert log_of(tmp_path / "whole") != log_of(tmp_path / "unedited")


def test_each_epoch_edits_anew_and_validation_rows_stay_apart(small_model, tmp_path, monkeypatch):
    # A number is never edited, so it tells the rows apart.
    lines = [f"{n} splendid {text},{label}\n" for n, (text, label) in enumerate(make_rows(40))]
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(lines))
    seen, model_inputs = collections.defaultdict(list), _classifier.model_inputs

    def watched(model, tokenizer, texts, max_length):
        seen[model.training] += [text for (text,) in texts]
        return model_inputs(model, tokenizer, texts, max_length)

    monkeypatch.setattr(_classifier, "model_inputs", watched)
    options = {"method": "plain", "epochs": 3, "edits": 0.9, "edit_kind": "typos", "device": "cpu"}
    result = train(tmp_path / "rows.csv", model=small_model, output=tmp_path / "out", **options)
    held_out = {text for (text,) in result.validation.texts}
    assert set(seen[False]) == held_out
    counts = collections.Counter(text.split()[0] for text in seen[True])
    assert counts == {
        str(n): 3 for n in range(40) if n not in {int(t.split()[0]) for t in held_out}
    }
    assert len(set(seen[True])) > 2.8 * len(counts)


@pytest.mark.parametrize("micro_batch_size", [8, 3])
def test_consistency_has_the_gradient_of_its_definition(model_without_dropout, micro_batch_size):
    options = {"edits": 0.15, "edit_kind": "typos", "consistency_weight": 2.5}
    job = job_for(
        model_without_dropout, "consistency", micro_batch_size=micro_batch_size, **options
    )
    model, versions = job.classifier.model, (job.splits.train, job.begin_epoch(0))
    assert 0 < sum(map(tuple.__eq__, *(version.texts for version in versions))) < 8
    torch.nn.init.normal_(model.classifier.weight, std=30)  # or the two answers hardly differ
    batches = [job.classifier.encode(version, range(8)) for version in versions]
    p, q = (
        torch.distributions.Categorical(logits=job.classifier.forward(batch).logits.double())
        for batch in batches
    )
    labels, kl = batches[0]["labels"], torch.distributions.kl_divergence
    loss, divergence = -(p.log_prob(labels) + q.log_prob(labels)).mean() / 2, kl(p, q) + kl(q, p)
    assert divergence.mean() > 0.01
    expected = torch.autograd.grad(loss + 2.5 * divergence.mean(), list(model.parameters()))
    learner = Learner(job, METHODS["consistency"])
    learner.step()
    found = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(found, list(expected), rtol=1e-3, atol=1e-3)
    assert learner.metrics()["raw_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_other_edits_do_not_resume_a_run(run, edits):
    run("out", *edits)
    assert "--edits" in run("out", *edits, "--edits=0.2", fails=True)
    assert "--edits" in run("out", fails=True)


def test_what_cannot_be_edited_is_refused_before_training(run, tmp_path):
    assert "--edit-kind has no effect without --edits" in run(
        "out", "--edit-kind=typos", fails=True
    )
    assert "between 0 and 1" in run("out", "--edits=30", fails=True)
    message = run("out", "--edits=0.5", f"--wordnet={tmp_path}", fails=True)
    assert "Synonyms need WordNet" in message
    assert "--edit-kind typos" in message
    (tmp_path / "rows.csv").write_text(
        "text,label\n" + "".join(f"好{n},{n % 2}\n" for n in range(40))
    )
    assert "finds no word to edit" in run("out", "--edits=0.5", "--edit-kind=typos", fails=True)
    assert not (tmp_path / "out" / "log.jsonl").exists()
