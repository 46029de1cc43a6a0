"""Fixtures of the tests that run commands."""

import pytest
import torch

from floodingx_ext.__main__ import main
from tests.finetune.helpers import save_small_model


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)  # as in the subprocesses, whose weights must match bit for bit


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return save_small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model_without_dropout(tmp_path_factory):
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return save_small_model(tmp_path_factory.mktemp("model"), initializer_range=0.2, **options)


@pytest.fixture
def floodingx(capsys):
    """Runs a command in this process, and returns its output or, if it must fail, its error."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        output = capsys.readouterr()
        assert bool(status) == fails, output.err
        run.err = output.err
        return output.err if fails else output.out

    return run
