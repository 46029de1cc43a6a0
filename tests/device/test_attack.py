"""``attack`` and ``compare``. They need the extra [attack]."""

import json
import re

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from floodingx_ext.robustness import attack
from floodingx_ext.robustness._attacks.kinds import SUBSTITUTES
from floodingx_ext.robustness._victims.victim import Victim
from tests.device.helpers import readme_commands
from tests.device.test_train import (  # noqa: F401
    test_a_step_waits_once_beside_the_waits_of_transformers,
)
from tests.finetune.helpers import write_rows
from tests.robustness.conftest import resource_flags, resource_folder, trained  # noqa: F401

# ruff: noqa: F811


def outcomes(folder):
    records = map(json.loads, (folder / "examples.jsonl").read_text().splitlines())
    return [(record["outcome"], record["adversarial"], record["queries"]) for record in records]


@pytest.mark.parametrize("name", [*SUBSTITUTES, *SUBSTITUTES.values()])
def test_each_attack_ends_as_on_the_cpu(floodingx, trained, resource_flags, tmp_path, device, name):
    for place in (device, "cpu"):
        flags = [f"--attack={name}", "--examples=4", f"--output={tmp_path / str(place)}"]
        floodingx("attack", trained, *resource_flags, *flags, f"--device={place}")
    assert outcomes(tmp_path / str(device) / name) == outcomes(tmp_path / "cpu" / name)


def test_the_commands_of_the_readme(floodingx, small_model, resource_flags, tmp_path, device):
    commands = readme_commands()
    assert commands
    for number, words in enumerate(commands):
        line = re.sub(r"--(validation-)?file \S+", "", " ".join(words))
        words = line.replace("runs/", f"{tmp_path}/").split()
        if words[0] == "compare" and not words[1].startswith("-"):  # on the models made before it
            flags = [*resource_flags[:-1], "--examples=4"]
            assert "Survives MLM-Swap" in floodingx(*words, *flags)
            continue
        own = [f"--model={small_model}", f"--file={write_rows(tmp_path / 'rows.csv')}"]
        own += ["--epochs=2"] + ([] if "--output" in words else [f"--output={tmp_path}/{number}"])
        own += resource_flags[:-1] if words[0] == "compare" else []
        assert floodingx(*words, *own)
        assert f"x {device.type}." in floodingx.err


def test_a_model_that_accelerate_prepared_is_attacked_without_its_autocast(trained, device):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(trained), [("a good film",)]
    try:
        prepared = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    forward, expected = prepared.forward, Victim(trained, torch.device("cpu")).logits(rows)
    for place in (device, torch.device("cpu")):
        torch.testing.assert_close(Victim(prepared, place, tokenizer).logits(rows), expected)
    assert prepared.forward is forward


def test_torchs_default_device_changes_nothing(trained, resource_folder, tmp_path, device):
    options = {"wordnet": resource_folder / "wordnet", "encoder": trained, "examples": 4}
    attack(trained, output=tmp_path / "usual", **options)
    with device:
        attack(trained, output=tmp_path / "default", **options)
    assert outcomes(tmp_path / "default/char-edit") == outcomes(tmp_path / "usual/char-edit")
