"""Damaged checkpoints and full disks."""

import contextlib
import resource
import signal
import zipfile

import pytest

from floodingx_ext.finetune._train.learner import Learner
from tests.finetune.helpers import assert_same_run
from tests.finetune.test_resume import Killed, at_call, die, run  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize("damage", ["zeroed", 10_000, 0])
def test_a_damaged_checkpoint_is_refused_with_the_way_on(run, tmp_path, damage):
    with at_call(Learner, "step", 6, die), pytest.raises(Killed):
        run("out", "--checkpoint-every=4")
    path = tmp_path / "out/checkpoint.pt"
    largest = max(
        zipfile.ZipFile(path).infolist(), key=lambda e: e.file_size * ("/data/" in e.filename)
    )
    with path.open("r+b") as file:
        file.seek(largest.header_offset + 500)
        file.write(bytes(1000)) if damage == "zeroed" else file.truncate(damage)
    error = run("out", fails=True)
    assert all(part in error for part in (str(path), "damaged", "--overwrite"))
    run("whole"), run("out", "--overwrite")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


@contextlib.contextmanager
def file_size_limit():
    usual, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or usual[0], usual[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        signal.signal(signal.SIGXFSZ, handler)


def test_no_room_for_the_model_is_told_before_the_first_step(run):
    with file_size_limit() as limit, at_call(Learner, "step", 1, die):
        limit(8000)
        error = run("out", fails=True)
    assert "not enough disk space" in error


def test_training_goes_on_while_neither_checkpoint_nor_log_can_be_written(run, floodingx, tmp_path):
    run("whole")
    with (
        file_size_limit() as limit,
        at_call(Learner, "step", 2, lambda: limit(150)),
        at_call(Learner, "step", 14, lambda: limit(None)),
    ):
        run("out", "--checkpoint-every=4")
    assert floodingx.err.count("not enough disk space") == 3
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert not list((tmp_path / "out").glob(".reserved"))


def test_a_final_save_that_fails_keeps_the_checkpoint(run, floodingx, tmp_path):
    run("whole")
    with file_size_limit() as limit, at_call(Learner, "step", 15, lambda: limit(8000)):
        error = run("out", "--checkpoint-every=7", fails=True)
    assert "not enough disk space" in error
    run("out")
    assert "Resuming after step 14" in floodingx.err
    assert_same_run(tmp_path / "out", tmp_path / "whole")
