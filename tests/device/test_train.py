"""``train``, ``find-level``, the integrations and the examples."""

import os
import re

import pytest
import torch
import transformers

from floodingx_ext import flood
from floodingx_ext._runs import Processes
from floodingx_ext.finetune import FloodingTrainer, train
from floodingx_ext.finetune._train import TRAINING_METHODS
from floodingx_ext.finetune._train.classifier import Classifier
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.methods import METHODS
from tests.device.helpers import only_mps, waits_of
from tests.finetune.helpers import (
    job_for,
    log_of,
    result_of,
    save_small_model,
    weights,
    write_rows,
)
from tests.finetune.test_resume import Killed, at_call, command, die
from tests.finetune.test_trainer import RATE, make_bert, make_rows, whole_batch_loss
from tests.reference import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:floodingx_ext uses plain torch")


@pytest.fixture
def run(model_without_dropout, tmp_path, floodingx, device):
    write_rows(tmp_path / "rows.csv")

    def run(output, method, *flags, place=device, fails=False):
        flags = (f"--output={tmp_path / output}", f"--device={place}", "--epochs=2", *flags)
        return floodingx(*command(model_without_dropout, tmp_path, method, *flags), fails=fails)

    return run


def assert_alike(folder, other):
    """Adam turns the rounding in a gradient of about 0 into whole steps, so not the weights."""
    for ours, theirs in zip(log_of(folder), log_of(other), strict=True):
        assert ours == pytest.approx(theirs, abs=2e-3)


@pytest.mark.parametrize("method", [*TRAINING_METHODS, "find-level"])
def test_each_method_trains_as_on_the_cpu(run, tmp_path, device, method):
    # A device has random numbers of its own.
    flags = ["--adv-init=0"] * (method in ("pgd", "freelb", "tavat", "infobert"))
    flags += ["--info-beta=0", "--info-gamma=0"] * (method == "infobert")
    run("device", method, *flags)
    run("cpu", method, *flags, place="cpu")
    assert result_of(tmp_path / "device")["device"] == device.type
    assert_alike(tmp_path / "device", tmp_path / "cpu")


def test_edits_are_the_same_on_a_device(run, tmp_path):
    for output, place in [("device", {}), ("cpu", {"place": "cpu"})]:
        run(output, "flooding-x", "--edits=0.5", "--edit-kind=typos", **place)
    assert_alike(tmp_path / "device", tmp_path / "cpu")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("method", ["flooding-x", "infobert"])
def test_with_dropout_and_in_each_precision(run, small_model, tmp_path, method, precision):
    run("out", method, f"--model={small_model}", f"--precision={precision}")
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "out").values())


@pytest.mark.parametrize("method", ["flooding-x", "tavat", "infobert"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_run_resumes_on_the_other_device(run, floodingx, tmp_path, device, method, order):
    first, second = [device, "cpu"][::order]
    with at_call(Learner, "step", 6, die), pytest.raises(Killed):
        run("broken", method, "--checkpoint-every=4", place=first)
    run("broken", method, place=second)
    assert "Resuming after step 4" in floodingx.err
    if method == "flooding-x":
        run("whole", method, place="cpu")
        assert_alike(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(
    "method", ["plain", "flooding", "label-smoothing", "consistency", "pgd", "freelb", "tavat"]
)
def test_a_step_waits_once_beside_the_waits_of_transformers(small_model, device, method):
    options = {"flooding": {"level": 0.9}, "consistency": {"edit_kind": "typos"}}.get(method, {})
    job = job_for(small_model, method, 16, Processes(device), micro_batch_size=4, **options)
    learner = Learner(job, METHODS[method])
    batch, passes = job.classifier.encode(job.splits.train, range(4)), []
    own = waits_of(lambda: job.classifier.forward(batch))  # it may look at the attention mask
    job.classifier.model.register_forward_hook(lambda *_: passes.append(1))
    assert sum(waits_of(learner.step) for _ in range(3)) <= 3 + own * len(passes)


@pytest.mark.parametrize("way", ["set_default_device", "with"])
def test_torchs_default_device_changes_nothing(small_model, tmp_path, device, way):
    options = {"model": small_model, "epochs": 2, "batch_size": 8, "group_by_length": True}
    expected = train(write_rows(tmp_path / "rows.csv"), output=tmp_path / "usual", **options)
    try:
        torch.set_default_device(device if way == "set_default_device" else None)
        with device if way == "with" else torch.no_grad(), torch.enable_grad():
            found = train(tmp_path / "rows.csv", output=tmp_path / "default", **options)
            assert torch.ones(1).device == device
    finally:
        torch.set_default_device(None)
    assert found.validation_loss == expected.validation_loss


@pytest.mark.parametrize("step", ["__init__", "loss"])
def test_running_out_of_memory_gets_advice(run, step):
    def fill():
        raise RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB).")

    with at_call(Classifier, step, 1, fill):
        assert "Set --micro-batch-size" in run("out", "plain", fails=True)


@only_mps
def test_fp16_does_without_the_fused_optimizer(run):
    def refuse():
        raise AssertionError("It applies a step that overflowed.")

    with at_call(Learner, "step", 6, die), pytest.raises(Killed):
        run("out", "plain", "--precision=fp16", "--checkpoint-every=4", place="cpu")
    with at_call(torch, "_fused_adamw_", 1, refuse):
        run("out", "plain", "--precision=fp16")


@pytest.mark.parametrize("level", [5.0, "auto"])
def test_the_trainer_chooses_the_device(tmp_path, device, level):
    options = {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "max_steps": 1}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    arguments = transformers.TrainingArguments(
        str(tmp_path), report_to=[], dataloader_pin_memory=False, save_strategy="no", **options
    )
    arguments._n_gpu = 1
    trainer = FloodingTrainer(make_bert(), arguments, train_dataset=make_rows(8), flood_level=level)
    trainer.train()
    plain = make_bert()
    flood(whole_batch_loss(plain, make_rows(8)), 0 if level == "auto" else level).backward()
    torch.optim.SGD(plain.parameters(), RATE).step()
    assert trainer.model.device == device
    torch.testing.assert_close(trainer.model.cpu().state_dict(), plain.state_dict())
    assert len(trainer.flooding.search.result().history) == (level == "auto")


@only_mps
def test_lightning_chooses_the_device(tmp_path, monkeypatch):
    from tests.training.test_frameworks import auto, fit, lightning

    accelerator = lightning.pytorch.accelerators.MPSAccelerator
    for kind in (accelerator, lightning.fabric.accelerators.MPSAccelerator):
        monkeypatch.setattr(kind, "is_available", staticmethod(lambda: True))
    callbacks = {"auto": auto(), "cpu": auto()}
    for name, callback in callbacks.items():
        trainer, _ = fit(tmp_path, callback, 32, max_epochs=1, accelerator=name)
        assert isinstance(trainer.accelerator, accelerator) == (name == "auto")
    ours, theirs = (
        [r.accordance for r in c.flooding.search.result().history] for c in callbacks.values()
    )
    assert len(ours) == 4
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("script", "flags", "pattern"),
    [
        ("finetune_bert.py", "--level=auto --epochs=2 --model={model}", r"accordance -0\.\d"),
        ("accelerate_loop.py", "--output={folder}", "The range is"),
    ],
)
def test_the_examples(tmp_path, script, flags, pattern):
    model = save_small_model(tmp_path / "model", max_position_embeddings=128)
    program = (
        "import runpy, sys; from tests import standin; sys.path.insert(0, 'examples');"
        f"runpy.run_path('examples/{script}', run_name='__main__'); assert standin.waits()"
    )
    flags = flags.format(model=model, folder=tmp_path).split()
    result = run_python("-c", program, *flags, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    assert re.search(pattern, result.stdout)
