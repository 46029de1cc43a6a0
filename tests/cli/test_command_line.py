"""What all commands share."""

import sys

import pytest

from floodingx_ext.__main__ import main
from tests.reference import ROOT


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    return capsys.readouterr().err


def test_a_stray_argument_gets_the_usage_of_its_command(capsys):
    sample = str(ROOT / "examples/sample.tsv")
    assert "A data file goes after --file" in refusal(capsys, "train", sample)
    assert "--file" not in refusal(capsys, "inspect", sample, sample)
    assert "floodingx train: error: unrecognized arguments: --epoch 3\n" in refusal(
        capsys, "train", "--epoch", "3"
    )
    assert "floodingx: error: unrecognized arguments: --loud" in refusal(capsys, "--loud", "info")


def test_a_missing_extra_is_named_for_each_way_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "textattack", None)
    assert main(["attack", "model", "--attack", "char-edit"]) == 1
    error = capsys.readouterr().err
    parts = ["needs textattack", "'.[attack]'", ".whl[attack]'", "[attack] @ git+"]
    assert [part for part in parts if part not in error] == []
