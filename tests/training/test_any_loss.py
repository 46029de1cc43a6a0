"""``split.backward()`` against plain autograd in float64, for any loss and any micro-batches."""

import warnings

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from floodingx_ext import accordance, class_gradients, probe_accordance
from floodingx_ext._training import additivity
from tests.losses import JOINABLE, UNLIKE, UNREADABLE, generated_losses, per_row
from tests.models import assert_same_grads, loss_of, make_batch, make_model, rows_loss

LOSSES = JOINABLE | UNLIKE | UNREADABLE
LABELS = st.lists(st.sampled_from([0, 1, 2, -100]), min_size=1, max_size=9)


def splits_of(model, name, labels, cuts=()):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(len(labels), 6, generator=generator).double()
    y, w = torch.tensor(labels), torch.rand(len(labels), generator=generator).double() + 0.1

    def loss_on(rows):
        return LOSSES.get(name, name)(model(x[rows]), y[rows], w[rows])

    parts = [p for p in torch.arange(len(labels)).tensor_split(sorted(cuts)) if len(p)]
    splits = [class_gradients(lambda r, p=p: loss_on(p[r]), model, y[p]) for p in parts]
    return splits, loss_on(slice(None))


def check(name, labels, cuts, side):
    model, plain = make_model().double(), make_model().double()
    loss = splits_of(plain, name, labels)[1]
    # With smoothing, a row of weight 0 adds to the loss but not to its denominator.
    assume(loss.isfinite() and not (name == "smoothing and class weights" and cuts and 2 in labels))
    level = max(loss.item() + side * 1e-6, 0)
    (loss if loss >= level else 2 * level - loss).backward()
    returned = sum(splits_of(model, name, labels, cuts)[0]).backward(level)
    torch.testing.assert_close(returned, loss.detach())
    assert_same_grads(model, plain)


@pytest.mark.filterwarnings("ignore:It is not clear what")
@settings(derandomize=True, deadline=None, max_examples=200)
@example("smoothing and class weights", [0, 1, 2], [], 1)
@given(
    st.sampled_from(list(JOINABLE)), LABELS, st.lists(st.integers(1, 8)), st.sampled_from([-1, 1])
)
def test_micro_batches_give_the_plain_flooded_step(name, labels, cuts, side):
    check(name, labels, cuts, side)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.sampled_from(list(UNLIKE | UNREADABLE)), LABELS, st.sampled_from([-1, 1]))
def test_one_batch_gives_it_even_where_the_classes_do_not_add_up(name, labels, side):
    check(name, labels, [], side)


def test_micro_batches_that_cannot_be_joined_are_named():
    model, labels = make_model().double(), [0, 0, 0, 1]
    with pytest.raises(ValueError, match="means with different denominators"):
        sum(splits_of(model, "unlike terms", labels, [2])[0])
    with pytest.raises(ValueError, match="means with different denominators"):
        sum(splits_of(model, "smoothing and class weights", [0, 1, 2], [2])[0])
    with pytest.warns(UserWarning, match="not clear what the loss divides by"):
        sum(splits_of(model, "weights divided first", labels, [2])[0])


@pytest.mark.parametrize("name", JOINABLE)
def test_once_measured_a_mean_of_torchs_costs_no_further_pass(name):
    model, rows = make_model(dropout=0.5).double(), []
    splits_of(model, name, [0, 1, 1, 0])
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    splits_of(model, name, [0, 1, 1, -100, 0, 1])
    assert rows[:-1] == [1, 2, 3] + [6] * (name == "row weights over their sum")


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    generated_losses(),
    st.lists(st.tuples(LABELS, st.lists(st.integers(1, 8), max_size=2)), max_size=3),
)
def test_any_loss_gives_the_plain_step_or_says_that_it_may_not(loss, steps):
    model, plain = make_model().double(), make_model().double()
    for labels, cuts in [([0, 1, 2, 0, 1, 0, 0], []), *steps]:
        expected = splits_of(plain, loss, labels)[1]
        if not expected.isfinite():
            continue
        model.zero_grad(), plain.zero_grad()
        expected.backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                found = sum(splits_of(model, loss, labels, cuts)[0]).backward()
            except ValueError as error:
                caught.append(error)
        assert cuts or not caught
        if not caught:
            torch.testing.assert_close(found, expected.detach())
            assert_same_grads(model, plain)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: torch.nn.LSTM(6, 6, 2, dropout=0.5, batch_first=True),
        lambda: torch.nn.TransformerEncoderLayer(6, 2, 8, dropout=0.5, batch_first=True),
    ],
)
def test_measuring_turns_off_the_dropout_inside_a_layer_and_leaves_no_trace(layer):
    model, x, y, rows_seen = layer(), torch.randn(4, 2, 6), torch.tensor([0, 1, 1, 0]), []

    def loss_fn(rows):
        rows_seen.append(len(rows))
        output = model(x[rows])
        return per_row((output[0] if isinstance(output, tuple) else output)[:, -1], y[rows]).mean()

    states = []
    for _ in ("measures", "remembers"):
        torch.manual_seed(1)
        class_gradients(loss_fn, model, y)
        states.append(torch.get_rng_state())
    assert rows_seen == [2, 2, 4, 2, 2, 2, 2]
    assert torch.equal(*states)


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


def test_stated_weights_join_any_micro_batches_with_no_further_pass_or_warning(recwarn):
    model, plain, (x, y) = make_model(), make_model(), make_batch([0, 1, 1, 2, 0])
    w, calls = torch.tensor([1.0, 2, 3, 4, 5]), []

    def loss_on(model, rows):
        calls.append(len(rows))
        return (per_row(model(x[rows]), y[rows]) * w[rows] / w[rows].sum()).sum()

    sum(
        class_gradients(lambda r, p=p: loss_on(model, p[r]), model, y[p], row_weights=w[p])
        for p in torch.arange(5).split([1, 4])
    ).backward()
    assert (sum(calls), len(recwarn)) == (5, 0)
    loss_on(plain, torch.arange(5)).backward()
    assert_same_grads(model, plain)
    with pytest.raises(ValueError, match="row_weights must be 5 finite numbers"):
        class_gradients(lambda rows: loss_on(model, rows), model, y, row_weights=-w)


def test_a_loss_that_stops_adding_up_is_noticed(monkeypatch):
    monkeypatch.setattr(additivity, "CALLS_BETWEEN_CHECKS", 1)
    model, x, y = by_hand()

    def step(w):
        def loss_fn(rows):
            return (per_row(model(x[rows]), y[rows]) * w[rows] / w[rows].mean()).mean()

        return class_gradients(loss_fn, model, y).loss.item()

    assert step(torch.ones(4)) == pytest.approx(0.56326, abs=1e-5)
    with pytest.warns(UserWarning, match="those of an earlier batch did"):
        assert step(torch.tensor([1.0, 1, 1, 9])) == pytest.approx(1.06326, abs=1e-5)


def test_batch_norm_gives_the_plain_step_and_statistics_with_a_warning():
    model, plain = (make_model().insert(1, torch.nn.BatchNorm1d(16)) for _ in range(2))
    batch = make_batch([0, 1, 1, 0, 2, 2])
    with pytest.warns(UserWarning, match="BatchNorm in training mode"):
        class_gradients(rows_loss(model, batch), model, batch[1]).backward()
    loss_of(plain)(batch).backward()
    assert_same_grads(model, plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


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
    found = accordance(split.grads, split.labels).item(), probe.accordance, probe.loss
    assert found == pytest.approx((-1, -1, loss), abs=1e-5)
