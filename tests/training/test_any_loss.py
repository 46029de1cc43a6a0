"""``split.backward()`` against plain autograd in float64, for any loss and any micro-batches."""

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from floodingx_ext import accordance, class_gradients, probe_accordance
from tests.losses import JOINABLE, UNLIKE, UNREADABLE
from tests.models import assert_same_grads, make_model

LOSSES = JOINABLE | UNLIKE | UNREADABLE
LABELS = st.lists(st.sampled_from([0, 1, 2, -100]), min_size=1, max_size=9)


def splits_of(model, name, labels, cuts=()):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(len(labels), 6, generator=generator).double()
    y, w = torch.tensor(labels), torch.rand(len(labels), generator=generator).double() + 0.1

    def loss_on(rows):
        return LOSSES[name](model(x[rows]), y[rows], w[rows])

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


@settings(derandomize=True, deadline=None, max_examples=300)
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
def test_a_mean_costs_no_further_pass(name):
    model, rows = make_model().double(), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    splits_of(model, name, [0, 1, 1, -100, 0, 1])
    assert rows[:-1] == [1, 2, 3]


@pytest.mark.parametrize(
    ("labels", "weight", "loss", "gradient"),
    [
        ([0, 0, 0, 1], torch.tensor([1.0, 9.0]), 1.06326, 0.4811),
        ([0, 0, 1, -100], None, 0.6466, 0.0644),
    ],
)
def test_class_weights_and_ignored_rows_by_hand(labels, weight, loss, gradient):
    model, x, y = torch.nn.Linear(1, 2), torch.ones(4, 1), torch.tensor(labels)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([1.0, 0.0])})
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
