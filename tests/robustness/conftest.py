import sys

import pytest

from floodingx_ext.__main__ import main
from tests.finetune.fixtures import *  # noqa: F403
from tests.finetune.helpers import write_rows
from tests.robustness import stand_ins


@pytest.fixture(scope="session")
def resource_folder(tmp_path_factory):
    return stand_ins.write_all(tmp_path_factory.mktemp("resources"))


@pytest.fixture
def resource_flags(resource_folder, small_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", stand_ins.TENSORFLOW)
    monkeypatch.setitem(sys.modules, "tensorflow_hub", stand_ins.TensorFlowHub)
    return [
        f"--vectors={resource_folder}/word_embeddings/paragramcf",
        f"--nltk-data={resource_folder}/nltk_data",
        f"--wordnet={resource_folder}/wordnet",
        f"--masked-lm={resource_folder}/bert-base-uncased",
        f"--use={resource_folder}",
        f"--encoder={small_model}",
        "--device=cpu",
    ]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, small_model):
    folder = tmp_path_factory.mktemp("trained")
    rows = write_rows(folder / "rows.csv", 80)
    flags = "--method=plain --batch-size=8 --learning-rate=0.01 --epochs=12 --device=cpu"
    files = [f"--file={rows}", f"--model={small_model}", f"--output={folder / 'model'}"]
    assert main(["train", *flags.split(), *files]) == 0
    return folder / "model"
