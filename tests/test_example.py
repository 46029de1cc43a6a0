"""The example scripts, and the benchmarks' quick mode."""

import json
import re
import runpy
import sys

import pytest
import torch

from tests.reference import ROOT, run_python


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs a script in this process, which has its imports already, and returns its output."""
    logging = pytest.importorskip("transformers").logging

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.setattr(sys, "path", [str(ROOT / "examples"), *sys.path])
    torch.set_num_threads(1)
    verbosity = logging.get_verbosity()
    yield run
    logging.set_verbosity(verbosity)


@pytest.mark.slow
def test_the_example_trains_down_to_the_flood_level(example):
    output = example("finetune_bert.py", "--epochs=14", "--level=0.3")
    epochs = re.findall(r"raw loss (\S+)  accordance (\S+)", output)
    assert len(epochs) == 14
    assert float(epochs[0][1]) < -0.5
    assert float(epochs[-1][0]) == pytest.approx(0.3, abs=0.08)


@pytest.mark.slow
def test_every_contender_of_the_benchmark_computes_accordance(tmp_path):
    pytest.importorskip("transformers")
    result = run_python("-m", "benchmarks.speed", "--quick", "--offline", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    for case in json.loads((tmp_path / "speed-cpu.json").read_text())["cases"]:
        errors = [row["error"] for row in case["contenders"].values() if row["error"] is not None]
        assert len(errors) > (4 if "accordance" in case else 2)
        assert max(errors) < 1e-3 < abs(case.get("accordance", 1))


@pytest.mark.slow
def test_the_example_plots_accordance_by_layer(example, tmp_path):
    output = example("monitor_layers.py", "--steps=4", "--plot", tmp_path / "layers.png")
    values = [float(value) for value in re.findall(r"accordance ([+-]\S+)", output)]
    assert len(values) == 4
    assert values[0] < -0.5  # a new head pulls the two classes in opposite ways
    assert "41 of 41 parameters take the fast way" in output
    assert (tmp_path / "layers.png").stat().st_size > 10_000
