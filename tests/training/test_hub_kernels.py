"""The probe on a Llama whose kernels for inference have no backward, as the Hub's need not."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from floodingx_ext import probe_accordance
from tests import reference

transformers = pytest.importorskip("transformers")
kernels = pytest.importorskip("kernels")
from transformers.models.llama.modeling_llama import rotate_half  # noqa: E402

INFERENCE, TRAINING = kernels.Mode.INFERENCE, kernels.Mode.TRAINING
LABELS = torch.tensor([0, 1, 0, 1])
training_calls = []


class InferenceSilu(nn.Module):
    has_backward = False

    def forward(self, input):
        return nn.functional.silu(input.detach())


class TrainingSilu(nn.Module):
    def forward(self, input):
        training_calls.append(self.training)
        return nn.functional.silu(input)


class InferenceRotary(nn.Module):
    has_backward = False

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return [(x * cos[:, None] + rotate_half(x) * sin[:, None]).detach() for x in (q, k)]


class Repository(SimpleNamespace):
    __hash__ = object.__hash__


def offered(layer):
    return Repository(load=lambda: layer)


@pytest.fixture(autouse=True)
def _stand_in_kernels():
    silu = {INFERENCE: offered(InferenceSilu), TRAINING: offered(TrainingSilu)}
    rotary = {INFERENCE: offered(InferenceRotary)}
    training_calls.clear()
    with kernels.use_kernel_mapping({"SiLU": {"cpu": silu}, "rotary_pos_emb": {"cpu": rotary}}):
        yield


def in_training(model):
    model.train().set_use_kernels(True)


def in_training_for_the_compiler(model):
    model.train().set_use_kernels(True, mode=TRAINING | kernels.Mode.TORCH_COMPILE)


def as_from_pretrained(model):
    model.eval().set_use_kernels(True)


def kernelized_by_hand(model):
    kernels.kernelize(model.eval(), mode=INFERENCE, device="cpu")


def loaded_on_a_device_without_kernels(model):
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        as_from_pretrained(model)


WITH_TRAINING_KERNELS = [in_training, in_training_for_the_compiler, as_from_pretrained]
WITH_PLAIN_LAYERS = [kernelized_by_hand, loaded_on_a_device_without_kernels]


def loss_of(model):
    return lambda batch: model(batch[0], labels=batch[1]).loss


def state_of(model):
    hidden = [own for m in model.modules() for own in getattr(m, "_kernel_funcs", {}).values()]
    return [dict(vars(layer)) for layer in (*model.modules(), *hidden)]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("prepare", [*WITH_TRAINING_KERNELS, *WITH_PLAIN_LAYERS])
def test_the_probe_gives_plain_torchs_value_and_puts_the_kernels_back(prepare, is_wrapped):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20, "num_hidden_layers": 1}
    options = {"initializer_range": 0.5, "attention_dropout": 0.5, "pad_token_id": 0}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes, **options)
    model = transformers.LlamaForSequenceClassification(config)
    plain = copy.deepcopy(model).eval()
    batches = [(torch.randint(1, 20, (4, 5)), LABELS) for _ in range(2)]
    cells = [(ids[labels == c], labels[labels == c]) for ids, labels in batches for c in (0, 1)]
    grads = [torch.autograd.grad(loss_of(plain)(cell), [*plain.parameters()]) for cell in cells]
    cosines = reference.cosines(reference.flatten(grads))
    expected = (cosines[0, 3] + cosines[1, 2]).item() / 2  # another class, in another batch

    prepare(model)
    if prepare in WITH_TRAINING_KERNELS:  # a patch, which kernelizing again would remove
        model.model.norm.forward = model.model.norm.forward
    probed, before = nn.ModuleList([model]) if is_wrapped else model, state_of(model)
    found = probe_accordance(probed, loss_of(model), batches).accordance
    assert found == pytest.approx(expected, abs=1e-6)
    assert state_of(model) == before
    assert set(training_calls) == (set() if prepare in WITH_PLAIN_LAYERS else {False})
    with pytest.raises(ZeroDivisionError):
        probe_accordance(probed, lambda _: 1 / 0, batches)
    assert state_of(model) == before
