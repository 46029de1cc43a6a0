"""Flags and keywords come from one declaration, and agree."""

import argparse
import random
import typing

import pytest
import torch

pytest.importorskip("transformers")
import numpy
from transformers.utils import logging

from floodingx_ext import finetune, robustness
from floodingx_ext._cli import commands
from floodingx_ext._options import options_of
from floodingx_ext.finetune import _train
from tests.finetune.fixtures import small_model  # noqa: F401
from tests.finetune.helpers import write_rows

SIGNATURES = {
    finetune.train: _train.TRAIN,
    finetune.find_level: _train.FIND_LEVEL,
    robustness.attack: robustness.ATTACK,
    robustness.compare: robustness.COMPARE,
}


@pytest.mark.parametrize("function", SIGNATURES)
def test_each_flag_is_a_typed_keyword_and_has_help(function):
    getattr(commands, function.__name__)(parser := argparse.ArgumentParser())
    (keywords,) = typing.get_args(typing.get_type_hints(function)["options"])
    flags = {action.dest: action.help for action in parser._actions if action.option_strings}
    assert (
        flags.keys() - {"help", "file", "validation_file", "as_json"}
        == keywords.__annotations__.keys()
    )
    assert all(len(text) > 15 for text in flags.values())
    assert parser.format_help()


def test_every_declared_option_is_the_keyword_of_some_command():
    signatures = [*SIGNATURES.values(), robustness.TABLE]
    declared = {n for s in signatures for owner in s.sections.values() for n in options_of(owner)}
    assert declared - {n for s in signatures for n in s.options()} == {"file", "validation_file"}


def test_a_run_is_a_model_to_train_on_and_leaves_the_callers_state(small_model, tmp_path):  # noqa: F811
    def state():
        generators = (
            random.getstate(),
            str(numpy.random.get_state()),
            torch.get_rng_state().tolist(),
        )
        return generators, logging.get_verbosity(), logging.is_progress_bar_enabled()

    rows, before = write_rows(tmp_path / "rows.csv"), state()
    first = finetune.train(rows, model=small_model, method="plain", epochs=1, output=tmp_path / "a")
    assert state() == before
    second = finetune.train(rows, model=first, method="plain", epochs=1, output=tmp_path / "b")
    stored = _train.StoredRun(second.output).description()
    assert _train.base_model_of(stored) == str(first.output)
    with pytest.raises(TypeError, match="model must be a string, not a Linear"):
        finetune.train(rows, model=torch.nn.Linear(1, 1))
