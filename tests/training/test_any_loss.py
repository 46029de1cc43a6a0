"""``split.backward()`` against plain autograd in float64, for any loss and any micro-batches."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from floodingx_ext import AccordanceTracker, accordance, class_gradients, probe_accordance
from tests.losses import CLASS_WEIGHTS, LOSSES, generated_losses, per_row, weighted
from tests.models import assert_same_grads, loss_of, make_batch, make_model, rows_loss
from tests.training.test_probe import stored_accordance

LABELS = st.lists(st.sampled_from([0, 1, 2, -100]), min_size=1, max_size=9)
CUTS, SIDES = st.lists(st.integers(1, 8), max_size=3), st.sampled_from([-1, 1])


def rows_of(labels, cuts):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(len(labels), 6, generator=generator).double()
    y, w = torch.tensor(labels), torch.rand(len(labels), generator=generator).double() + 0.1
    return x, y, w, [p for p in torch.arange(len(y)).tensor_split(sorted(cuts)) if len(p)]


def check_step(splits, model, loss, plain, side):
    level = max(loss.item() + side * 1e-6, 0)
    (loss if loss >= level else 2 * level - loss).backward()
    torch.testing.assert_close(sum(splits).backward(level), loss.detach())
    assert_same_grads(model, plain)


@settings(max_examples=300)
@example(LOSSES["smoothing and class weights"], [0, 1, -100], [], 1)
@given(st.sampled_from(list(LOSSES.values())) | generated_losses(), LABELS, CUTS, SIDES)
def test_any_loss_gives_the_step_of_a_plain_loop_that_weights_by_rows(loss, labels, cuts, side):
    model, plain = make_model().double(), make_model().double()
    x, y, w, parts = rows_of(labels, cuts)
    expected = sum(loss(plain(x[p]), y[p], w[p]) * len(p) / len(y) for p in parts)
    assume(expected.isfinite())
    splits = (
        class_gradients(lambda r, p=p: loss(model(x[p[r]]), y[p[r]], w[p[r]]), model, y[p])
        for p in parts
    )
    cells = [p[y[p] == label] for p in parts for label in set(y[p].tolist()) - {-100}]
    if all(loss(plain(x[cell]), y[cell], w[cell]).isfinite() for cell in cells):
        check_step(splits, model, expected, plain, side)
    else:
        with pytest.raises(ValueError, match="alone, but not for the whole batch"):
            sum(splits)


@given(LABELS, CUTS, SIDES)
def test_row_weights_make_micro_batches_add_up_to_the_whole_batch(labels, cuts, side):
    model, plain = make_model().double(), make_model().double()
    x, y, _, parts = rows_of(labels, cuts)
    w = CLASS_WEIGHTS[y.clamp(min=0)] * (y >= 0)
    assume(w.any())
    splits = [
        class_gradients(
            lambda r, p=p: weighted(model(x[p[r]]), y[p[r]]), model, y[p], row_weights=w[p]
        )
        for p in parts
    ]
    assert sum(splits).labels == sorted({0, 1} & set(labels))
    check_step(splits, model, weighted(plain(x), y), plain, side)


def contrastive(z, y):
    return per_row(z @ z.T, torch.arange(len(z))).mean()


@pytest.mark.parametrize(
    "term",
    [
        contrastive,
        lambda z, y: per_row(z, y).topk((len(y) + 1) // 2).values.mean(),
        lambda z, y: (z - z.mean(0)).square().mean(),
    ],
)
def test_a_term_that_warms_up_from_zero_gives_the_plain_run_with_its_dropout(term):
    def run(backward):
        model = make_model(dropout=0.3).double()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            x, y = make_batch([0, 1, 2, 0, 1, 0])

            def loss_fn(rows, x=x, y=y, step=step):
                z = model(x[rows].double())
                return per_row(z, y[rows]).mean() + 0.2 * step * term(z, y[rows])

            optimizer.zero_grad()
            backward(loss_fn, model, y)
            optimizer.step()
        return model.state_dict()

    ours = run(lambda *arguments: class_gradients(*arguments).backward())
    torch.testing.assert_close(ours, run(lambda loss_fn, *_: loss_fn(slice(None)).backward()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_small_term_on_a_head_of_its_own_survives_autocast(dtype):
    model, plain = (nn.ModuleList([make_model(), nn.Linear(3, 4)]) for _ in range(2))
    x, y = make_batch([0, 1, 2, 0] * 4)

    def loss_on(model, rows):
        z = model[0](x[rows])
        return F.cross_entropy(z, y[rows]) + 0.02 * contrastive(model[1](z), y[rows])

    with torch.autocast("cpu", dtype):
        split = class_gradients(functools.partial(loss_on, model), model, y)
        loss = loss_on(plain, slice(None))
    split.backward()
    loss.backward()
    assert_same_grads(model, plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("row_weights", "passes"), [(None, [6, 2, 3]), ([1, 1, 1, 0, 1, 1], [2, 3])]
)
def test_only_unstated_weights_cost_a_pass_over_the_whole_batch(row_weights, passes):
    model, rows, y = make_model(), [], torch.tensor([0, 1, 1, -100, 0, 1])
    loss_fn = rows_loss(model, (torch.randn(6, 6), y))
    class_gradients(loss_fn, model, y)  # the first call also checks that the rows are used
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    class_gradients(loss_fn, model, y, row_weights=row_weights)
    assert rows == passes


@pytest.mark.parametrize("label", [2, -100])
def test_rows_of_weight_0_spoil_neither_step_nor_tracker_nor_probe_once_stated(label):
    model, plain, tracker = make_model(), make_model(), AccordanceTracker()
    batches = [make_batch([0, 1, 0]) for _ in range(3)]

    def loss_fn(batch, model=model):
        return weighted(model(batch[0]), batch[1])

    def split_of(x, y):
        w = CLASS_WEIGHTS[y.clamp(min=0)] * (y >= 0)
        return class_gradients(lambda rows: loss_fn((x[rows], y[rows])), model, y, row_weights=w)

    empty = torch.randn(2, 6), torch.full((2,), label)
    padded = [tuple(map(torch.cat, zip(batch, empty, strict=True))) for batch in batches]
    for batch in padded:
        split = split_of(*batch) + split_of(*empty)
        tracker.update(split.grads, split.labels)
        split.backward()
        loss_fn(batch, plain).backward()
    assert_same_grads(model, plain)
    probe = probe_accordance(model, loss_fn, padded, labels=lambda b: b[1].where(b[1] != 2, -100))
    assert (tracker.skipped, probe.skipped, split.labels) == (0, 0, [0, 1])
    found = tracker.compute().item(), probe.accordance
    assert found == pytest.approx([stored_accordance(model, batches)] * 2, abs=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        weighted,
        functools.partial(weighted, label_smoothing=0.1),
        functools.partial(F.cross_entropy, ignore_index=2),
        lambda z, y: per_row(z, y)[y != 2].mean(),
        lambda z, y: F.cross_entropy(z, y) + F.cross_entropy(z, y.where(y != 2, -100)),
    ],
)
def test_a_class_that_has_no_loss_of_its_own_is_refused(loss):
    model, (x, y) = make_model(), make_batch([0, 1, 2, 0])
    with pytest.raises(ValueError, match=r"for class 2 alone.*row_weights"):
        class_gradients(lambda rows: loss(model(x[rows]), y[rows]), model, y)
    with pytest.raises(ValueError, match=r"for class 2 of batches\[0\] alone.*-100"):
        probe_accordance(model, lambda batch: loss(model(batch[0]), batch[1]), [(x, y)] * 2)


def test_a_micro_batch_of_ignored_rows_gives_the_plain_loops_loss_and_step():
    model, plain = make_model(), make_model()
    batches = [make_batch([0, 1]), (torch.randn(2, 6), torch.full((2,), -100))]
    split = sum(class_gradients(rows_loss(model, batch), model, batch[1]) for batch in batches)
    (loss := sum(loss_of(plain)(batch) / 2 for batch in batches)).backward()
    torch.testing.assert_close(split.backward(), loss.detach(), equal_nan=True)
    assert_same_grads(model, plain)


def test_nan_in_the_data_is_not_taken_for_a_weight_of_0():
    model, (x, y) = make_model(), make_batch([0, 1, 0, 1])
    x[3] = math.nan
    parts = [(x[rows], y[rows]) for rows in (slice(3), slice(3, 4))]
    for batches in (parts, [(x, y)]):
        model.zero_grad()
        split = sum(class_gradients(rows_loss(model, batch), model, batch[1]) for batch in batches)
        assert split.backward().isnan()
        assert model[0].weight.grad.isnan().all()
        assert accordance(split.grads, split.labels).isnan()


def by_hand():
    model = torch.nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0.0])})
    return model, torch.ones(4, 1), torch.tensor([0, 0, 0, 1])


@pytest.mark.parametrize(
    ("reduce", "loss", "gradient"),
    [
        (lambda terms, y: terms.sum() / 4, 0.56326, -0.01894),
        (lambda terms, y: terms.sum() / y.sum().clamp(min=1), 2.25305, -0.07577),
        (lambda terms, y: terms.topk((len(y) + 1) // 2).values.mean(), 0.81326, 0.23106),
        (lambda terms, y: sum(terms.mean() for _ in range(1024)) / 1024, 0.56326, -0.01894),
    ],
)
def test_losses_that_only_look_like_means(reduce, loss, gradient):
    model, x, y = by_hand()
    split = class_gradients(lambda r: reduce(per_row(model(x[r]), y[r]), y[r]), model, y)
    assert split.backward().item() == pytest.approx(loss, abs=1e-4)
    assert model.bias.grad[0].item() == pytest.approx(gradient, abs=1e-4)
    probe = probe_accordance(
        model, lambda b: reduce(per_row(model(b[0]), b[1]), b[1]), [(x, y)] * 2
    )
    assert probe.accordance == pytest.approx(-1)


@pytest.mark.parametrize("row_weights", [[1, -1], [1], [1, math.inf], ["a", "b"]])
def test_bad_row_weights(row_weights):
    model, batch = make_model(), make_batch([0, 1])
    with pytest.raises(ValueError, match="row_weights must be 2 finite numbers"):
        class_gradients(rows_loss(model, batch), model, batch[1], row_weights=row_weights)


class FunctionalNorm(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


def as_channels(norm):
    return nn.Sequential(nn.Unflatten(1, (4, 4)), norm, nn.Flatten())


@pytest.mark.parametrize("row_weights", [None, [1] * 6])
@pytest.mark.parametrize("given", ["model", "parameters", "the head's parameters"])
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm1d(16),
        lambda: nn.SyncBatchNorm(16),
        lambda: nn.BatchNorm1d(16, track_running_stats=False).eval(),
        lambda: as_channels(nn.InstanceNorm1d(4, track_running_stats=True)),
    ],
)
def test_a_layer_with_the_batchs_statistics_is_refused(norm, given, row_weights):
    model, batch = make_model().insert(1, norm()), make_batch([0, 1, 1, 0, 2, 2])
    model[:2].requires_grad_(given != "the head's parameters")
    parameters = model if given == "model" else model.parameters()
    with pytest.raises(ValueError, match=r"statistics from its batch.*AccordanceMonitor"):
        class_gradients(rows_loss(model, batch), parameters, batch[1], row_weights=row_weights)


@pytest.mark.parametrize("norm", [FunctionalNorm(), nn.BatchNorm1d(16, track_running_stats=False)])
def test_batch_statistics_that_outlast_evaluation_mode_are_refused(norm):
    model, batch = make_model().insert(1, norm).eval(), make_batch([0, 1, 1, 0])
    with pytest.raises(ValueError, match="statistics from its batch"):
        class_gradients(rows_loss(model, batch), model, batch[1])
    with pytest.raises(ValueError, match="statistics from its batch"):
        probe_accordance(model, loss_of(model), [batch] * 2)


@pytest.mark.parametrize("row_weights", [None, [1] * 5])
@pytest.mark.parametrize(
    "norm", [lambda: nn.BatchNorm1d(16).eval(), lambda: as_channels(nn.InstanceNorm1d(4))]
)
def test_a_norm_that_keeps_the_rows_apart_gives_the_plain_step(norm, row_weights):
    model, plain = (make_model().insert(1, norm()) for _ in range(2))
    batch = make_batch([0, 1, 1, 0, 2])
    class_gradients(rows_loss(model, batch), model, batch[1], row_weights=row_weights).backward()
    loss_of(plain)(batch).backward()
    assert_same_grads(model, plain)


def test_a_loss_that_cannot_take_one_row_is_explained():
    model, (x, y) = make_model(), make_batch([0, 0, 1])
    with pytest.raises(ValueError, match=r"(?s)class 1, which has one row.*AccordanceMonitor"):
        class_gradients(lambda rows: model(x[rows]).topk(2, dim=0).values.mean(), model, y)


@pytest.mark.parametrize("way", ["logits", "features", "row_weights", "probe"])
def test_a_forward_pass_outside_loss_fn_is_explained(way):
    model, (x, y) = make_model(), make_batch([0, 1, 0])
    cut = 2 if way == "features" else 4
    hidden, stated = model[:cut](x), [1] * 3 if way == "row_weights" else None

    def loss_fn(rows):
        return F.cross_entropy(model[cut:](hidden[rows]), y[rows])

    def call():
        if way == "probe":
            return probe_accordance(model, lambda b: loss_fn(b[0]), [(torch.arange(3), y)] * 2)
        return class_gradients(loss_fn, model, y, row_weights=stated)

    with pytest.raises(ValueError, match=r"ran outside loss_fn.*AccordanceMonitor"):
        call()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_layer_gets_its_gradient_or_a_refusal(is_reentrant):
    model, plain, (x, y) = make_model(), make_model(), make_batch([0, 1, 1])

    def loss_fn(rows):
        hidden = checkpoint(model[:3], x[rows].requires_grad_(), use_reentrant=is_reentrant)
        return per_row(model[3](hidden), y[rows]).mean()

    if is_reentrant:
        with pytest.raises(ValueError, match="use_reentrant=False"):
            class_gradients(loss_fn, model, y)
    else:
        class_gradients(loss_fn, model, y).backward()
        loss_of(plain)((x, y)).backward()
        assert_same_grads(model, plain)


@pytest.mark.parametrize(
    ("labels", "weight", "loss", "gradient"),
    [
        ([0, 0, 0, 1], torch.tensor([1.0, 9.0]), 1.06326, 0.4811),
        ([0, 0, 1, -100], None, 0.6466, 0.0644),
    ],
)
def test_class_weights_and_ignored_rows_by_hand(labels, weight, loss, gradient):
    (model, x, _), y = by_hand(), torch.tensor(labels)
    criterion = torch.nn.CrossEntropyLoss(weight)
    split = class_gradients(lambda rows: criterion(model(x[rows]), y[rows]), model, y)
    assert split.backward().item() == pytest.approx(loss, abs=1e-5)
    assert model.bias.grad.tolist() == pytest.approx([gradient, -gradient], abs=1e-4)
    assert split.labels == [0, 1]
    probe = probe_accordance(
        model, lambda batch: criterion(model(batch[0]), batch[1]), [(x, y)] * 2
    )
    found = accordance(split.grads, split.labels).item(), probe.accordance
    assert found == pytest.approx((-1, -1), abs=1e-5)
