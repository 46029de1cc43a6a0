"""The example scripts, and the benchmarks' quick mode."""

import json
import random
import re
import runpy
import sys

import pytest
import torch

import floodingx_ext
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


def save_language_model(folder, words):
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["end", *words])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "end"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="end")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_the_example_weights_domains_by_their_denoised_cosines(example, tmp_path, monkeypatch):
    words, draw, steps = {"a": "xyz", "b": "xyz", "c": "uvw"}, random.Random(0), []
    save_language_model(tmp_path, "uvwxyz")
    for name, own in words.items():
        texts = (" ".join(draw.choices(own, k=draw.randint(6, 9))) for _ in range(60))
        rows = (f"{text},{number % 2}\n" for number, text in enumerate(texts))
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(rows))

    def combine(grads, weights, add_to, real=floodingx_ext.combine):
        real(grads, weights, add_to=add_to)
        parts = (w * grad["lm_head.weight"] for w, grad in zip(weights, grads, strict=True))
        torch.testing.assert_close(add_to.lm_head.weight.grad, sum(parts))
        steps.append(weights)

    monkeypatch.setattr(floodingx_ext, "combine", combine)
    files, plot = [tmp_path / f"{name}.csv" for name in "cab"], tmp_path / "domains.png"
    flags = ["--model", tmp_path, "--steps=16", "--report-every=15", "--plot", plot]
    output = example("monitor_domains.py", *files, *flags)
    ab, ac, bc = map(float, re.findall(r"denoised ([+-]\S+),", output))
    assert ab == pytest.approx(1, abs=0.05)  # the same distribution
    assert max(ac, bc) < 0.5
    scores = torch.tensor([ab + ac, ab + bc, ac + bc]) / 2 + 1
    assert steps[:15] == [[1, 1, 1]] * 15
    assert steps[15] == pytest.approx((scores / scores.mean()).tolist(), abs=2e-3)
    assert "masked" not in output
    assert plot.stat().st_size > 10_000
