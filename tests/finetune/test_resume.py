"""Runs that are stopped, killed, repeated or spread over two processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from floodingx_ext.__main__ import main
from floodingx_ext.finetune._train.learner import Learner
from floodingx_ext.finetune._train.settings import SEARCH, TRAINING_METHODS, TWO_RUNS
from tests.finetune.helpers import assert_same_run, log_of, result_of, weights, write_rows
from tests.reference import ROOT
from tests.training.test_processes import launch, leave

ONE_RUN = [method for method in (*TRAINING_METHODS, SEARCH) if method != TWO_RUNS]


def command(model, folder, method, *flags):
    start = [SEARCH] if method == SEARCH else ["train", "--method", method]
    probing = ["--probe-every=3", "--probe-batches=3"]
    own = {
        "flooding": ["--level=0.69"],
        "flooding-x": probing,
        "consistency": ["--edit-kind=typos"],
        SEARCH: probing,
    }.get(method, [])
    shared = "--batch-size=8 --learning-rate=0.01 --epochs=3 --device=cpu --warmup=2"
    files = [f"--model={model}", f"--file={folder / 'rows.csv'}"]
    return [*start, *own, *files, *shared.split(), *map(str, flags)]


@pytest.fixture
def run(small_model, tmp_path, floodingx):
    write_rows(tmp_path / "rows.csv")

    def run(output, *flags, method="plain", fails=False):
        flags = (f"--output={tmp_path / output}", *flags)
        return floodingx(*command(small_model, tmp_path, method, *flags), fails=fails)

    return run


class Killed(BaseException):
    pass


@contextlib.contextmanager
def at_call(owner, name, number, action):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def counted(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield


def die():
    raise Killed


@pytest.mark.parametrize(
    ("method", "precision"),
    [*((method, "fp32") for method in ONE_RUN), ("freelb", "fp16")],
)
def test_a_broken_run_ends_as_an_unbroken_one(run, floodingx, tmp_path, method, precision):
    flags = (f"--precision={precision}", "--checkpoint-every=4")
    run("whole", *flags, method=method)
    for step in (3, 7, 6):  # before any checkpoint, then twice with log lines past the last one
        with at_call(Learner, "step", step, die), pytest.raises(Killed):
            run("broken", *flags, method=method)
    run("broken", *flags, method=method)
    assert "Resuming after step 8" in floodingx.err
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_flooding_x_resumes_on_either_side_of_finding_its_level(run, tmp_path):
    flags = ("--epochs=16", "--probe-every=6", "--checkpoint-every=2", "--rule=rise")
    run("whole", *flags, method="flooding-x")
    (found,) = [event["step"] for event in log_of(tmp_path / "whole") if event["event"] == "level"]
    for steps in (found - 1, 9):
        with at_call(Learner, "step", steps, die), pytest.raises(Killed):
            run("broken", *flags, method="flooding-x")
    run("broken", *flags, method="flooding-x")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_kill_at_each_write_to_disk(run, tmp_path):
    run("whole")
    for write in range(1, 100):
        with contextlib.suppress(Killed), at_call(os, "fsync", write, die):
            run(f"broken{write}", "--checkpoint-every=8")
            break
        run(f"broken{write}")
        assert_same_run(tmp_path / f"broken{write}", tmp_path / "whole")
    assert 6 < write < 99


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_request_to_stop_loses_no_step(run, floodingx, number):
    with at_call(Learner, "step", 7, lambda: signal.raise_signal(number)):
        assert "Stopped after step 7" in run("out", fails=True)
    run("out")
    assert "Resuming after step 7" in floodingx.err


@pytest.mark.slow
def test_sigkill(run, floodingx, small_model, tmp_path):
    flags = ("--epochs=20", "--checkpoint-every=1")
    arguments = command(small_model, tmp_path, "tavat", *flags, "--output", tmp_path / "killed")
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    program = [sys.executable, "-m", "floodingx_ext", *arguments]
    with subprocess.Popen(program, cwd=ROOT, env=environment) as process:
        while process.poll() is None and not (tmp_path / "killed/checkpoint.pt").exists():
            time.sleep(0.01)
        process.kill()
    run("killed", *flags, method="tavat")
    assert "Resuming" in floodingx.err
    run("whole", *flags, method="tavat")
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_no_run_is_overwritten_unasked(run, floodingx, tmp_path):
    run("out")
    (tmp_path / "out/notes.txt").write_text("mine")
    before = contents(tmp_path / "out")
    run("out")
    assert "already holds this run" in floodingx.err
    assert "its --seed is 42, not 1" in run("out", "--seed=1", fails=True)
    assert "its --method is plain" in run("out", method="pgd", fails=True)
    assert "could not be loaded" in run("out", "--overwrite", "--model=./none", fails=True)
    assert "folder of --model" in run("out", "--overwrite", "--model", tmp_path / "out", fails=True)
    with FileLock(tmp_path / "out/.lock"):
        assert "in use" in run("out", "--overwrite", fails=True)
    write_rows(tmp_path / "rows.csv", seed=1)
    assert "its train rows differ" in run("out", fails=True)
    assert contents(tmp_path / "out") == before

    run("out", "--overwrite")
    run("fresh")
    assert_same_run(tmp_path / "out", tmp_path / "fresh")
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def test_another_programs_settings_are_not_overwritten(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/settings.json").write_text("{}")
    assert "settings.json cannot be read" in run("out", "--overwrite", fails=True)


def test_a_damaged_checkpoint_is_named(run, tmp_path):
    with at_call(Learner, "step", 3, die), pytest.raises(Killed):
        run("out", "--checkpoint-every=1")
    path = tmp_path / "out/checkpoint.pt"
    path.write_bytes(path.read_bytes()[:2000])
    assert "checkpoint.pt cannot be read" in run("out", fails=True)


@pytest.mark.parametrize("method", ["flooding-x", SEARCH, "tavat", "infobert"])
def test_a_stored_run_of_format_1_resumes(floodingx, small_model, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.csv")
    shutil.copytree(small_model, "model")
    shutil.copytree(ROOT / f"tests/stored/run-1-{method}", "out")
    before = log_of(tmp_path / "out")
    floodingx(*command("model", Path(), method, "--output=out"))
    assert "Resuming after step 7" in floodingx.err
    assert log_of(tmp_path / "out")[: len(before)] == before
    assert result_of(tmp_path / "out")["steps"] == 15


# With 33 training rows, an epoch's last batch leaves the second process none.
SAME_AS_ONE_PROCESS = {"plain": [], "flooding": [], "pgd": ["--adv-init=0"]}
RESUMED = ["flooding-x", "tavat", "infobert"]


@pytest.mark.slow
def test_two_processes_under_torchrun(floodingx, small_model, model_without_dropout, tmp_path):
    write_rows(tmp_path / "rows.csv", 37)
    result = launch(__name__, tmp_path, small_model, model_without_dropout)
    assert result.returncode == 0, result.stderr
    for method, flags in SAME_AS_ONE_PROCESS.items():
        alone = tmp_path / f"{method}-alone"
        floodingx(*command(model_without_dropout, tmp_path, method, *flags, "--output", alone))
        assert result_of(tmp_path / method)["processes"] == 2
        for name, weight in weights(tmp_path / method).items():
            if "key.bias" not in name:  # its gradient is rounding error, which Adam amplifies
                torch.testing.assert_close(weight, weights(alone)[name], rtol=0, atol=1e-3)
        for ours, expected in zip(log_of(tmp_path / method), log_of(alone), strict=True):
            assert ours == pytest.approx(expected, abs=1e-4)
    for method in RESUMED:
        assert_same_run(tmp_path / f"{method}-broken", tmp_path / method)
    assert result.stderr.count("Resuming after step 7") == len(RESUMED)
    assert result.stdout.count("Validation accuracy") == len(SAME_AS_ONE_PROCESS) + 2 * len(RESUMED)


def run_on_each_rank(folder, model, model_without_dropout):
    def stop_second_rank():
        if os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)

    torch.distributed.init_process_group("gloo")
    for method, flags in SAME_AS_ONE_PROCESS.items():
        flags = [*flags, "--output", folder / method]
        assert main(command(model_without_dropout, folder, method, *flags)) == 0
    for method in RESUMED:
        half = "--precision=fp16" if method == "tavat" else "--precision=fp32"
        assert main(command(model, folder, method, half, "--output", folder / method)) == 0
        broken = command(model, folder, method, half, "--output", folder / f"{method}-broken")
        with at_call(Learner, "step", 7, stop_second_rank):
            assert main(broken) == 130
        assert main(broken) == 0


if __name__ == "__main__":
    run_on_each_rank(*map(Path, sys.argv[1:]))
    leave()
