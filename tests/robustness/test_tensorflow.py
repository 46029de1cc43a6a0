"""The paper's attacks with real TensorFlow, where the extra [paper-attacks] is installed."""

import importlib.util

import pytest
import torch

from floodingx_ext.robustness._attacks.folder import AttackFolder
from floodingx_ext.robustness._attacks.kinds import AttackSettings, ResourcePaths
from floodingx_ext.robustness._attacks.resources import Resources
from tests.finetune.helpers import write_rows
from tests.reference import run_python
from tests.robustness import stand_ins

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None

# An encoder with the Universal Sentence Encoder's interface, which counts hashed letters.
SAVE_ENCODER = """
import sys, tensorflow as tf

class Encoder(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, texts):
        letters = tf.strings.to_hash_bucket_fast(tf.strings.bytes_split(texts), 64)
        return tf.reduce_sum(tf.one_hot(letters, 64), 1) + 1

tf.saved_model.save(Encoder(), sys.argv[1])
"""


@pytest.mark.skipif(not HAS_TENSORFLOW, reason="needs the extra [paper-attacks]")
def test_the_papers_attacks_run_on_a_saved_model(trained, resource_flags, tmp_path):
    run_python("-c", SAVE_ENCODER, tmp_path / "use", check=True)
    names = ["textfooler", "bert-attack", "textbugger"]
    own = [f"--use={tmp_path / 'use'}", f"--file={write_rows(tmp_path / 'rows.csv', 8)}"]
    command = ["attack", trained, *resource_flags, *own, f"--output={tmp_path}", "--attack", *names]
    result = run_python("-m", "floodingx_ext", *command)
    assert result.returncode == 0, result.stderr
    for name in names:
        assert any(r["outcome"] == "succeeded" for r in AttackFolder(tmp_path / name).records())


def test_tensorflow_is_kept_off_the_gpu(resource_flags, resource_folder):
    folders = {"vectors": "word_embeddings/paragramcf", "nltk_data": "nltk_data", "use": "."}
    paths = ResourcePaths(**{name: resource_folder / place for name, place in folders.items()})
    stand_ins.TENSORFLOW.config.reset_mock()
    Resources([AttackSettings("textbugger")], paths, torch.device("cpu"))
    stand_ins.TENSORFLOW.config.set_visible_devices.assert_called_once_with([], "GPU")
