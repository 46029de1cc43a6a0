"""The monitor on a device: the CPU's results, with no wait before ``metrics``."""

import copy
import warnings

import pytest
import torch
from torch import nn

from floodingx_ext import AccordanceMonitor
from floodingx_ext._monitor import outer_products
from floodingx_ext._monitor.operators import each_operator
from tests import reference, standin
from tests.models import make_bert
from tests.monitor.helpers import Net, masked_gradients, mean_cosine

LABELS = torch.tensor([2, 0, 1, 0, 2, 2])


def cnn(is_coupled):
    norm = nn.BatchNorm2d(2).train(is_coupled)
    return nn.Sequential(nn.Conv2d(1, 2, 2), norm, nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))


def logits_of(model, x):
    output = model(x)
    return getattr(output, "logits", output)


def waits_in(call, device):
    if standin.DEVICE:
        before = standin.waits() + standin.uploads() * (device.type == "cuda")
        call()
        return standin.waits() + standin.uploads() * (device.type == "cuda") - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("kind", ["bert", "items", "cnn", "batch norm"])
@pytest.mark.parametrize("keeps", [False, True])
def test_a_step_gives_the_definition_and_never_waits(device, monkeypatch, kind, keeps):
    monkeypatch.setattr(outer_products, "_COST_OF_A_PART", 1e9 if kind == "items" else -1e9)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if kind in ("bert", "items"):
        model, x = make_bert(), torch.randint(20, (6, 5))
    else:
        model, x = cnn(kind == "batch norm"), torch.randn(6, 1, 3, 3)
    on_device, inputs, targets = copy.deepcopy(model).to(device), x.to(device), LABELS.to(device)
    monitor = AccordanceMonitor(on_device, keep_gradients=keeps, denoise=kind == "cnn")

    def waits_of(block):
        def step():
            with block:
                nn.functional.cross_entropy(logits_of(on_device, inputs), targets).backward()

        on_device.zero_grad()
        return waits_in(step, device)

    plain = waits_of(torch.enable_grad())
    waits_of(monitor(LABELS))
    waits_of(monitor(LABELS))  # the kernels have now checked themselves
    assert waits_of(monitor(LABELS)) == plain
    logits = logits_of(model, x)
    loss = nn.functional.cross_entropy(logits, LABELS)
    expected = mean_cosine(masked_gradients(model, [logits], loss, LABELS))
    assert monitor.metrics()["accordance"] == pytest.approx(expected, abs=1e-5)
    loss.backward()
    grads = [[p.grad.cpu() for p in own.parameters()] for own in (on_device, model)]
    rounding = {} if standin.DEVICE else {"rtol": 1e-4, "atol": 1e-4}  # a GPU adds in other orders
    torch.testing.assert_close(*grads, **rounding)


def test_a_step_uploads_one_value_for_each_row(device):
    model, ids, uploaded = make_bert().to(device), torch.randint(20, (6, 5)).to(device), []
    monitor = AccordanceMonitor(model)

    def note(operator, args, kwargs):
        result = operator(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not result.is_cpu:
            uploaded.extend(own.numel() for own in args if getattr(own, "is_cpu", 0) and own.ndim)
        return result

    for _ in range(2):
        uploaded.clear()
        model.zero_grad()
        with each_operator(note), monitor(LABELS):
            model(ids).logits.square().sum().backward()
    assert uploaded == [len(LABELS)]


def test_cudnn_is_shown_only_powers_of_two_while_it_tunes_itself(device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("this needs CUDA")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(outer_products, "_COST_OF_A_PART", -1e9)
    model, x, sizes = cnn(is_coupled=False), torch.randn(6, 1, 3, 3), set()
    monitor = AccordanceMonitor(on_device := copy.deepcopy(model).to(device))

    def note(operator, args, kwargs):
        if operator is torch.ops.aten.convolution_backward.default:
            sizes.add(len(args[0]))
        return operator(*args, **kwargs)

    with each_operator(note), monitor(LABELS):
        on_device(x.to(device)).sin().sum().backward()
    logits = model(x)
    expected = mean_cosine(masked_gradients(model, [logits], logits.sin().sum(), LABELS))
    assert monitor.metrics()["accordance"] == pytest.approx(expected, abs=1e-5)
    assert sizes - {len(x)} == {1, 2}


def test_gathered_tokens_keep_their_rows(device):
    def forward(m, x, tokens):
        lines = m.first(x).flatten(0, 1)
        return lines.index_add(0, tokens, m.expert(lines[tokens]) * (1 + m.scale)).view_as(x)

    model = Net(forward, first=nn.Linear(3, 3), expert=nn.Linear(3, 3), scale=torch.ones(3)).float()
    x, tokens = torch.randn(6, 2, 3), torch.tensor([7, 0, 3, 10, 11])
    monitor = AccordanceMonitor(on_device := copy.deepcopy(model).to(device))
    with monitor(LABELS):
        on_device(x.to(device), tokens.to(device)).sin().sum().backward()
    result = model(x, tokens)
    expected = mean_cosine(masked_gradients(model, [result], result.sin().sum(), LABELS))
    assert monitor.metrics()["accordance"] == pytest.approx(expected, abs=1e-5)
    assert "masked" not in monitor.explain()


def test_a_failed_check_waits_for_metrics_and_is_never_reported(device):
    model, x = cnn(is_coupled=False).to(device), torch.randn(6, 1, 3, 3).to(device)
    monitor, targets = AccordanceMonitor(model, keep_gradients=True), LABELS.to(device)

    def step():
        model.zero_grad()
        with monitor(LABELS):
            nn.functional.cross_entropy(model(x), targets).backward()

    step()
    with model[0].weight.register_hook(lambda grad: grad / grad.norm()):
        step()
        assert waits_in(step, device) == 0
        assert all(part.isnan().all() for part in monitor.grads[0].values())
    with pytest.raises(ValueError, match=r"parts of '0\.weight' do not add up"):
        monitor.metrics()
    assert [*monitor.metrics().values()][1:] == [1, 2]


def test_picked_lines_are_doubted_without_a_wait(device):
    model = Net(lambda m, x, rows: m.head(x.flatten(0, 1)[rows]), head=nn.Linear(3, 3))
    monitor = AccordanceMonitor(model := model.float().to(device))
    x, rows = torch.randn(6, 2, 3).to(device), torch.arange(6).to(device)

    def step():
        with monitor(LABELS):
            model(x, rows).square().sum().backward()

    step()
    model.zero_grad()
    assert waits_in(step, device) == 0
    with pytest.raises(ValueError, match="with all tokens of each row"):
        monitor.metrics()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_the_definition(device, dtype):
    model, x = cnn(is_coupled=False), torch.randn(6, 1, 3, 3)
    on_device = copy.deepcopy(model).to(device, dtype)
    monitor = AccordanceMonitor(on_device)
    with monitor(LABELS):
        nn.functional.cross_entropy(on_device(x.to(device, dtype)), LABELS.to(device)).backward()
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, LABELS)
    expected = mean_cosine(masked_gradients(model, [logits], loss, LABELS))
    assert monitor.metrics()["accordance"] == pytest.approx(expected, abs=0.02)


def load_with_hub_kernels(transformers, folder, device, monkeypatch):
    """Load as a user does, and fail unless transformers has swapped its kernels in."""
    kernels = pytest.importorskip("kernels")
    if device.type != "cuda":
        pytest.skip("transformers has no kernels for this device")
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    if standin.DEVICE:
        from tests.standin import hub

        monkeypatch.setattr(kernels.LayerRepository, "load", hub.load)
    model = transformers.LlamaForCausalLM.from_pretrained(folder).to(device).train()
    swapped = kernels.get_kernelized_layers(model)
    assert {"model.norm", "model.layers.0.mlp.act_fn"} <= swapped.layers.keys()
    assert swapped.funcs  # the rotary embedding
    return model


@pytest.mark.parametrize("layers", ["plain", "hub_kernels"])
def test_a_llama_under_autocast_takes_the_fast_way(device, tmp_path, monkeypatch, layers):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)
    plain = transformers.LlamaForCausalLM(config)
    if layers == "plain":
        model = copy.deepcopy(plain).to(device)
    else:
        plain.save_pretrained(tmp_path)
        model = load_with_hub_kernels(transformers, tmp_path, device, monkeypatch)
    ids = torch.randint(4, (6, 8)) + LABELS[:, None]  # neighbouring domains share more words
    monitor = AccordanceMonitor(model, class_pairs=True)
    with monitor(LABELS):
        with torch.autocast(device.type, torch.bfloat16):
            output = model(ids.to(device), labels=ids.to(device))
        output.loss.backward()

    assert output.logits.dtype == torch.bfloat16
    count = len([*model.parameters()])
    assert f"{count} of {count} parameters take the fast way" in monitor.explain()
    assert "masked" not in monitor.explain()
    losses = [plain(ids[own == LABELS], labels=ids[own == LABELS]).loss for own in range(3)]
    separate = [torch.autograd.grad(loss, [*plain.parameters()]) for loss in losses]
    monitor.metrics()
    pairs = [list(row.values()) for row in monitor.class_pairs.values()]
    reference.assert_near(reference.cosines(reference.flatten(separate)), pairs, 0.01)
    plain(ids, labels=ids).loss.backward()
    grads = [[p.grad.cpu() for p in own.parameters()] for own in (model, plain)]
    found, wanted = reference.flatten(grads)
    assert (found - wanted).norm() < 0.02 * wanted.norm()
