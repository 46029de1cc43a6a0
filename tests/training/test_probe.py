import math
import random
import statistics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from floodingx_ext import Flooding, probe_accordance
from floodingx_ext._model import names_by_group
from floodingx_ext._probe.jackknife import standard_error
from tests import reference
from tests.models import loss_of, make_batch, make_model, rows_loss
from tests.reference import flatten

LABELS = [[0, 1, 2, 0], [1, 1, 0], [2, 2], [0, 2, 1], [1, 0, 0]]


def stored_accordance(model, batches, parameters=None):
    cells = [(c, i) for i, batch in enumerate(batches) for c in batch[1].unique().tolist()]
    parameters = parameters or list(model.parameters())
    grads = [
        torch.autograd.grad(rows_loss(model, batches[i])(batches[i][1] == c), parameters)
        for c, i in cells
    ]
    return reference.accordance(flatten(grads), *zip(*cells, strict=True))


@pytest.mark.parametrize("width", [16, 20_000])
def test_the_value_is_exact_and_its_error_is_the_jackknifes(width):
    model = torch.nn.Sequential(
        torch.nn.Linear(6, width), torch.nn.Tanh(), torch.nn.Linear(width, 3)
    )
    batches = list(map(make_batch, LABELS))
    probe = probe_accordance(model, loss_of(model), batches)
    assert probe.accordance == pytest.approx(stored_accordance(model, batches), abs=1e-6)
    whole = tuple(map(torch.cat, zip(*batches, strict=True)))
    assert probe.loss == pytest.approx(loss_of(model)(whole).item())
    left_out = [stored_accordance(model, batches[:i] + batches[i + 1 :]) for i in range(5)]
    jackknife = math.sqrt(4 * statistics.pvariance(left_out))
    # The wide model's gradients are folded, so its error is an estimate of the jackknife's.
    assert probe.standard_error == pytest.approx(jackknife, rel=1e-4 if width == 16 else 0.1)


def test_a_subset_of_the_parameters():
    model, batches = make_model(), list(map(make_batch, LABELS))
    probe = probe_accordance(model, loss_of(model), batches, parameters=["3.weight"])
    assert probe.accordance == pytest.approx(
        stored_accordance(model, batches, [model[3].weight]), abs=1e-6
    )
    with pytest.raises(ValueError, match="parameters names 'head'"):
        probe_accordance(model, loss_of(model), batches, parameters=["head"])


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_leaves_no_trace(context):
    model = make_model(dropout=0.5).insert(1, torch.nn.BatchNorm1d(16))
    model[0].eval()
    loader = DataLoader(TensorDataset(*make_batch([0, 1, 2] * 8)), 6, shuffle=True)
    loss_of(model)(next(iter(loader))).backward()

    def noisy_loss(batch):
        return loss_of(model)(batch) + 0 * (random.random() + np.random.rand() + torch.rand(()))

    def trace():
        tensors = [torch.get_rng_state(), *model.buffers(), *(p.grad for p in model.parameters())]
        modes = [module.training for module in model.modules()]
        return [t.tolist() for t in tensors], modes, random.getstate(), str(np.random.get_state())

    before = trace()
    with context():
        first, second = (probe_accordance(model, noisy_loss, loader) for _ in range(2))
    assert trace() == before
    assert first == second
    with pytest.raises(ZeroDivisionError):
        probe_accordance(model, lambda batch: noisy_loss(batch) + 1 / 0, loader)
    assert trace() == before


def test_dict_batches_are_cut_field_by_field():
    model, batches = make_model(), list(map(make_batch, LABELS))

    def as_dict(x, y):
        return {"inputs": {"x": x}, "labels": y, "names": list(map(str, y.tolist())), "epoch": 3}

    def loss_fn(batch):
        assert batch["names"] == list(map(str, batch["labels"].tolist()))
        assert batch["epoch"] == 3
        return loss_of(model)((batch["inputs"]["x"], batch["labels"]))

    probe = probe_accordance(model, loss_fn, [as_dict(*batch) for batch in batches])
    assert probe == probe_accordance(model, loss_of(model), batches)


def test_batches_with_nan_are_skipped_and_two_give_no_error_bar():
    model, batches = make_model(), [make_batch([0, 1]) for _ in range(3)]
    batches[1][0][0] = math.nan
    probe = probe_accordance(model, loss_of(model), batches)
    assert (probe.batches, probe.skipped, math.isnan(probe.standard_error)) == (2, 1, True)
    assert probe.accordance == pytest.approx(stored_accordance(model, batches[::2]), abs=1e-6)


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "batches cannot be probed"),
        ([make_batch([0, 1])], ValueError, "two batches and two classes"),
        ([{"x": torch.ones(2)}], TypeError, r"batches\[0\] has no labels"),
        (
            [(torch.ones(2, 6), torch.ones(2) / 2)],
            TypeError,
            r"labels of batches\[0\]\[0\] is a float",
        ),
    ],
)
def test_bad_batches(batches, error, message):
    model = make_model()
    with pytest.raises(error, match=message):
        probe_accordance(model, loss_of(model), batches)


@pytest.mark.slow
def test_two_standard_errors_cover_the_true_value():
    from benchmarks.coverage import simulate

    result = simulate(batches=8, true_cosine=-0.5, noise=0.5, size=20, trials=200)
    assert 0.85 <= result["coverage"] <= 0.995
    assert 0.8 <= result["error_over_spread"] <= 1.4


@pytest.mark.parametrize(
    ("pack", "labels"),
    [
        (lambda x, y: (x, y, torch.arange(len(y))), 1),
        (lambda x, y: {"image": x, "target": y}, "target"),
        (lambda x, y: {"x": x, "y": y, "labels": x}, lambda batch: batch["y"]),
    ],
)
def test_labels_names_the_classes(pack, labels):
    model, batches = make_model(), list(map(make_batch, LABELS))
    packed, expected = [pack(*batch) for batch in batches], stored_accordance(model, batches)

    def loss_fn(batch):
        return loss_of(model)(list(batch.values() if isinstance(batch, dict) else batch))

    options = {"loss_fn": loss_fn, "batches": packed, "labels": labels}
    flooding = Flooding(model, "auto", probe_every=1, **options)
    flooding(torch.tensor(1.0))
    found = probe_accordance(model, **options).accordance, flooding.metrics()["accordance"]
    assert found == pytest.approx((expected, expected), abs=1e-6)
    with pytest.raises(ValueError, match=r"labels is 'other', but batches\[0\] has"):
        probe_accordance(model, loss_fn, packed, labels="other")
    if isinstance(packed[0], dict):
        with pytest.raises(TypeError, match="Pass labels="):
            probe_accordance(model, loss_fn, packed)


@pytest.mark.parametrize(
    "last",
    [
        lambda number: torch.arange(2) + 2 * number,  # an index
        lambda number: torch.tensor([number, 2]),  # one from a sampler with replacement
        lambda number: torch.tensor([[1.0], [2.0]]),  # the rows' weights
        lambda number: ("news", "mail"),  # their domains
    ],
)
def test_a_tuple_with_two_candidates_must_name_its_labels(last):
    model, pairs = make_model(), [make_batch([0, 1]) for _ in range(3)]
    batches = [(*pair, last(number)) for number, pair in enumerate(pairs)]
    with pytest.raises(ValueError, match=r"could be its labels.*Pass labels="):
        probe_accordance(model, loss_of(model), batches)
    with pytest.raises(ValueError, match=r"could be its labels.*Pass labels="):
        Flooding(model, "auto", loss_fn=loss_of(model), batches=batches)
    found = probe_accordance(model, loss_of(model), batches, labels=1).accordance
    assert found == pytest.approx(stored_accordance(model, pairs), abs=1e-6)


def test_labels_that_never_repeat_must_be_named():
    model = make_model()
    batches = [make_batch([0, 1]), make_batch([2])]
    with pytest.raises(ValueError, match=r"No label repeats among these 3 rows.*Pass labels="):
        probe_accordance(model, loss_of(model), batches)
    named = [{"x": x, "labels": y} for x, y in batches]
    found = (
        probe_accordance(model, loss_of(model), batches, labels=-1).accordance,
        probe_accordance(model, lambda b: loss_of(model)([*b.values()]), named).accordance,
    )
    assert found == pytest.approx([stored_accordance(model, batches)] * 2, abs=1e-6)


def test_a_class_beyond_the_margin_has_cosine_0():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    batch = torch.tensor([[5.0], [0.5], [0.5]]), torch.tensor([0, 1, 2])

    def hinge(batch):
        return (1 - model(batch[0])).relu().mean()

    for count in (2, 7):  # class by class, and batch by batch
        assert probe_accordance(model, hinge, [batch] * count).accordance == pytest.approx(1 / 3)


def test_batches_that_cannot_be_cut_into_rows_are_explained():
    model, y = make_model(), torch.tensor([0, 1, 0])
    bag = torch.nn.EmbeddingBag(9, 3)
    cases = [
        (model, lambda b: loss_of(model)((b[0].mean(0), b[1])), (torch.randn(5, 3, 6), y)),
        (bag, lambda b: F.cross_entropy(bag(*b[:2]), b[2]), (torch.arange(7), 2 * y.cumsum(0), y)),
    ]
    for owner, loss_fn, batch in cases:
        with pytest.raises(ValueError, match="whose first dimension is 3"):
            Flooding(owner, "auto", loss_fn=loss_fn, batches=[batch] * 40, labels=-1)


def test_the_jackknife_makes_no_copy_of_all_sketches():
    units, sizes = list(torch.randn(40, 16381)), []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.nbytes if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        assert standard_error(units, [0, 1] * 20, [i // 2 for i in range(40)]) > 0
    assert max(sizes) < sum(unit.nbytes for unit in units) / 20


@pytest.mark.parametrize("where", ["around", "inside", "weights"])
@pytest.mark.parametrize("case", ["a small loss", "a fitted model", "large inputs"])
def test_float16_gives_the_float32_reading(where, case):
    model, batches = make_model(), list(map(make_batch, LABELS))
    if case == "a fitted model":
        batches = [make_batch(labels, signal=20) for labels in LABELS]
        model = torch.nn.Linear(6, 3, bias=False)
        model.weight.data = torch.eye(3, 6)
    elif case == "large inputs":  # the first scale overflows
        batches = [(300 * x, y) for x, y in batches]
        model[0].weight.data /= 300
    expected, factor = stored_accordance(model, batches), 1e-8 if case == "a small loss" else 1

    def loss_fn(batch):
        with torch.autocast("cpu", torch.float16, enabled=where != "weights"):
            logits = model(batch[0].half() if where == "weights" else batch[0])
        return factor * F.cross_entropy(logits.float(), batch[1])

    model = model.half() if where == "weights" else model
    with torch.autocast("cpu", torch.float16, enabled=where == "around"):
        probe = probe_accordance(model, loss_fn, batches)
    assert (probe.accordance, probe.skipped) == (pytest.approx(expected, abs=2e-3), 0)


LAYERS = {
    "token": ["token"],
    "embeddings.words": ["embeddings.words.weight"],
    "blocks.1": ["blocks.1.mlp.0.weight", "blocks.1.query.lora_A.default.weight"],
    "blocks.10": ["blocks.10.mlp.0.weight"],
    "head.fc1": ["head.fc1.weight", "head.fc1.bias"],
    "head.fc2": ["head.fc2.base_layer.bias", "head.fc2.lora_B.default.weight"],
    "out.dense": ["out.modules_to_save.default.dense.weight"],
    "norm": ["norm.bias", "norm.parametrizations.weight.original0"],
}


@pytest.mark.parametrize(
    "prefix", ["", "model.", "_orig_mod.", "base_model.model.", "0.", "a.0.b."]
)
def test_wrapping_a_model_only_prefixes_its_layers(prefix):
    expected = {prefix + layer: [prefix + name for name in own] for layer, own in LAYERS.items()}
    names = [name for own in expected.values() for name in own]
    assert names_by_group(names, "layers") == expected
    for layer, own in expected.items():
        assert names_by_group(own, "layers", names) == {layer: own}
