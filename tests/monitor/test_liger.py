"""Liger's real kernels, in Triton's interpreter. That is chosen at import, hence a process."""

import copy
import importlib.util
import json
import os
import re
import sys

import pytest
import torch

from floodingx_ext import AccordanceMonitor
from tests.models import assert_same_grads
from tests.monitor.helpers import masked_gradients, mean_cosine
from tests.reference import run_python

DOMAINS = [0, 1, 2, 1]


@pytest.mark.slow
def test_ligers_kernels(tmp_path):
    if importlib.util.find_spec("liger_kernel") is None:
        pytest.skip("liger_kernel is not installed")
    result = run_python("-m", __name__, tmp_path, env={**os.environ, "TRITON_INTERPRET": "1"})
    assert result.returncode == 0, result.stderr


def let_the_interpreter_run_them():
    import numpy
    import triton.language as tl
    from liger_kernel.ops import layer_norm, rms_norm
    from triton.runtime import interpreter

    def as_on_a_gpu(value, convert=interpreter._implicit_cvt):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(numpy.float32([value]), tl.float32), tl.float32)

    interpreter._implicit_cvt = as_on_a_gpu
    layer_norm.rsqrt = rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)  # it has no libdevice


def expected(plain, ids):
    output = plain(ids, labels=ids)
    return mean_cosine(masked_gradients(plain, [output.logits], output.loss, DOMAINS))


def check_a_loop(model, ids, wanted):
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model, cross_entropy=True, fused_linear_cross_entropy=False)
    for checkpoints in (False, True):
        watched, unwatched = copy.deepcopy(model), copy.deepcopy(model)
        for own in (watched, unwatched) if checkpoints else ():
            own.gradient_checkpointing_enable({"use_reentrant": False})
        unwatched(ids, labels=ids).loss.backward()
        monitor = AccordanceMonitor(watched)
        with monitor(DOMAINS):
            watched(ids, labels=ids).loss.backward()
        assert_same_grads(watched, unwatched)
        assert "masked" not in monitor.explain()
        assert monitor.metrics()["accordance"] == pytest.approx(wanted, abs=1e-5)


def check_a_layer_norm():
    from liger_kernel.transformers import LigerLayerNorm

    plain = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4, 1e-6))
    model, x = torch.nn.Sequential(copy.deepcopy(plain[0]), LigerLayerNorm(4)), torch.randn(4, 4)
    monitor = AccordanceMonitor(model)
    with monitor(DOMAINS):
        model(x).sin().sum().backward()
    result = plain(x)
    wanted = mean_cosine(masked_gradients(plain, [result], result.sin().sum(), DOMAINS))
    assert monitor.metrics()["accordance"] == pytest.approx(wanted, abs=1e-5)


def check_trainer(folder, model, ids, wanted):
    import transformers

    from floodingx_ext.finetune import AccordanceCallback

    def trained(is_watched, **options):
        options |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "logging_steps": 1}
        options |= {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, use_liger_kernel=True, **options)
        rows = [{"input_ids": row, "labels": row} for row in ids]
        trainer = transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=rows)
        if is_watched:  # a row's first token tells its domain
            trainer.add_callback(AccordanceCallback(trainer, labels=lambda b: b["labels"][:, 0]))
        trainer.train()
        return trainer

    with pytest.raises(ValueError, match="LigerFusedLinearCrossEntropyFunction") as caught:
        trained(True)
    config = re.search(r"liger_kernel_config=({.*?})", str(caught.value))[1]
    way_on = {"liger_kernel_config": json.loads(config.lower())}
    watched, unwatched = trained(True, **way_on), trained(False, **way_on)
    torch.testing.assert_close(watched.model.state_dict(), unwatched.model.state_dict())
    assert watched.state.log_history[0]["accordance"] == pytest.approx(wanted, abs=1e-5)


def main(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32, "initializer_range": 0.3}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(32, (4, 4))
    ids[:, 0] = torch.tensor(DOMAINS)
    wanted = expected(model, ids)
    let_the_interpreter_run_them()
    check_trainer(folder, model, ids, wanted)
    check_a_loop(model, ids, wanted)
    check_a_layer_norm()


if __name__ == "__main__":
    main(sys.argv[1])
