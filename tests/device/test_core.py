"""The functions, the tracker, the probe and ``Flooding``, against the CPU and the definition."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from floodingx_ext import (
    AccordanceTracker,
    Flooding,
    accordance,
    class_gradients,
    combine,
    cosine_matrix,
    flood,
    gram,
    probe_accordance,
)
from floodingx_ext._accordance import parts
from tests import reference, standin
from tests.device.helpers import only_mps, readme_blocks, waits_of
from tests.finetune.test_trainer import make_bert
from tests.models import loss_of, make_batch, make_model, rows_loss
from tests.training.test_probe import LABELS, stored_accordance

pytestmark = pytest.mark.filterwarnings("ignore:floodingx_ext uses plain torch")


def on(device, tensors):
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def bert_loader():
    ids = torch.randint(20, (64, 5))
    return DataLoader([{"input_ids": row, "labels": i % 2} for i, row in enumerate(ids)], 8)


def test_the_python_blocks_of_the_readme_run_one_after_the_other(device, capsys, recwarn):
    names = {}
    for block in readme_blocks("python"):
        with device:
            exec(block, names)
        assert capsys.readouterr().out
    assert names["model"].weight.device == device
    assert len(names["flooding"].search.result().history) == 8
    assert not [warning for warning in recwarn if "batches an epoch" in str(warning.message)]


@pytest.mark.parametrize("is_spread", [False, True])
@pytest.mark.parametrize("copied_bytes", [64, 1 << 20])
def test_the_functions_follow_the_definition(device, monkeypatch, is_spread, copied_bytes):
    monkeypatch.setattr(parts, "_BYTES_PER_COPY", copied_bytes)
    grads, labels = reference.random_grads(4, [(3, 5), (7,), (2, 2), (9,)]), [0, 1, 1, 2]
    grads[1][1] = grads[2][3] = None
    places = [device, "cpu", device, device] if is_spread else [device] * 4
    moved = [[on(p, [t])[0] for p, t in zip(places, row, strict=True)] for row in grads]
    flat = reference.flatten(grads)
    reference.assert_near(gram(moved), flat @ flat.T, 1e-5)
    reference.assert_near(gram(moved, per_parameter=True), gram(grads, per_parameter=True), 1e-5)
    reference.assert_near(cosine_matrix(moved), reference.cosines(flat))
    for batches in (None, [0, 0, 1, 1]):
        value = accordance(moved, labels, batches=batches)
        reference.assert_near(value, reference.accordance(flat, labels, batches))
        assert value.device == device


@pytest.mark.parametrize("is_spread", [False, True])
def test_weighted_sums_and_derivatives_stay_on_their_devices(device, is_spread):
    grads, weights = reference.random_grads(3, [(3, 5), (7,), (9,)]), [0.5, -2.0, 1.0]
    places = [device, torch.device("cpu"), device] if is_spread else [device] * 3
    moved = [[t.to(p).clone() for p, t in zip(places, row, strict=True)] for row in grads]
    flat, on_device = reference.flatten(grads), torch.tensor(weights, device=device)
    parameters = [torch.zeros_like(tensor, requires_grad=True) for tensor in moved[0]]
    for given in (weights, on_device, list(on_device)):
        waits = waits_of(lambda: combine(moved, given, add_to=parameters))  # noqa: B023
        assert waits == 0 or is_spread
        total = combine(moved, given)
        assert [tensor.device for tensor in total] == places
        reference.assert_near(reference.flatten([total])[0], flat.new_tensor(weights) @ flat)
    added = reference.flatten([[parameter.grad for parameter in parameters]])[0]
    reference.assert_near(added, 3 * flat.new_tensor(weights) @ flat, 1e-5)
    stacked = combine(flat.float().to(device), on_device)
    reference.assert_near(stacked, flat.new_tensor(weights) @ flat)

    leaves = [[tensor.requires_grad_() for tensor in row] for row in moved]
    value = accordance(leaves, [0, 1, 0], differentiable=True)
    assert value.device == device
    value.backward()
    reference.cosines(flat.requires_grad_())[::2, 1].mean().backward()
    reference.assert_near(reference.flatten([[t.grad for t in row] for row in leaves]), flat.grad)


def test_one_parameter_on_two_devices_is_refused(device):
    with pytest.raises(ValueError, match=r"grads\[1\] is on cpu, but grads\[0\] is on"):
        gram([torch.ones(2, device=device), torch.ones(2)])
    with pytest.raises(ValueError, match="keeps its sums on one device"):
        AccordanceTracker().update([[torch.ones(2, device=device), torch.ones(2)]], [0])


@only_mps
def test_gram_copies_each_gradient_once(device):
    grads = [on(device, row) for row in reference.random_grads(2, [(100,)] * 30)]
    before = standin.bytes_to_host()
    assert waits_of(lambda: gram(grads)) == 2
    assert standin.bytes_to_host() - before == 2 * 3000 * 4


@pytest.mark.parametrize("order", [1, -1])
def test_a_tracker_resumes_on_the_other_device(device, order):
    grads, tracker = reference.random_grads(8, [(3, 5), (7,)]), AccordanceTracker()
    for start, place in zip((0, 4), [device, torch.device("cpu")][::order], strict=True):
        torch.save(tracker.state_dict(), file := io.BytesIO())
        tracker = AccordanceTracker()
        tracker.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for first in (start, start + 2):
            tracker.update([on(place, row) for row in grads[first : first + 2]], [0, 1])
    expected = reference.accordance(reference.flatten(grads), [0, 1] * 4, [0, 0, 1, 1, 2, 2, 3, 3])
    reference.assert_near(tracker.compute(), expected)
    assert tracker.compute().device == place


def test_class_gradients_give_the_plain_flooded_step(device):
    model, plain, batch = make_model().to(device), make_model(), make_batch([0, 1, 2, 0])
    moved = on(device, batch)
    class_gradients(rows_loss(model, moved), model, moved[1]).backward(5.0)
    flood(loss_of(plain)(batch), 5.0).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


@pytest.mark.parametrize(("row_weights", "waits"), [(None, 1), ([1] * 4, 0)])
def test_class_gradients_wait_only_to_find_rows_without_weight(device, row_weights, waits):
    model, batch = make_model().to(device), make_batch([0, 1, 2, 0])
    loss_fn = rows_loss(model, on(device, batch))

    def call():
        class_gradients(loss_fn, model, batch[1], row_weights=row_weights)

    call()  # the first call also checks that the rows are used
    assert waits_of(call) == waits


def test_flooding_each_micro_batch_is_refused(device):
    model, batch = make_model().to(device), on(device, make_batch([0, 1]))
    flooding = Flooding(model, 0.1)
    flooding(loss_of(model)(batch)).backward()
    with pytest.raises(RuntimeError, match="reverse_gradients"):
        flooding(loss_of(model)(batch)).backward()


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_reverse_gradients_waits_once_a_step_and_refuses_two_signs(device, is_fused, set_to_none):
    model, batch = make_model().to(device), on(device, make_batch([0, 1]))
    flooding = Flooding(model, 5.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=is_fused)

    def micro_batch():
        (loss := loss_of(model)(batch)).backward()
        flooding.reverse_gradients(loss)

    def step():
        optimizer.zero_grad(set_to_none)
        micro_batch()
        optimizer.step()

    assert [waits_of(step) for _ in range(4)] == [1] * 4
    micro_batch()
    with pytest.raises(RuntimeError, match="once before the step"):
        micro_batch()


class Spread(nn.Sequential):
    def forward(self, x):
        return self[3](self[1](self[0](x)).to(self[3].weight.device)).to(x.device)


@pytest.mark.parametrize("layout", ["whole", "spread", "saturated"])
def test_a_probe_moves_the_batches_to_the_model(device, layout):
    model, batches = make_model(), list(map(make_batch, LABELS))
    if layout == "saturated":  # the lengths of some gradients are then below 1e-18
        model[3].bias.data = torch.tensor([25.0, -25, -25])
    expected, moved = stored_accordance(model, batches), Spread(*copy.deepcopy(model)).to(device)
    if layout == "spread":
        moved[3].to("cuda:1" if device.type == "cuda" else "cpu")
    probe = probe_accordance(moved, loss_of(moved), batches, groups="layers")
    on_cpu = probe_accordance(model, loss_of(model), batches, groups="layers")
    assert probe.accordance == pytest.approx(expected, abs=1e-5)
    assert probe.standard_error == pytest.approx(on_cpu.standard_error, abs=1e-5)
    assert probe.groups == pytest.approx(on_cpu.groups, abs=1e-5)


def test_a_loss_fn_that_moves_its_own_inputs_gets_them_as_they_came(device):
    model, batches = make_model(), list(map(make_batch, LABELS))
    expected = stored_accordance(model, batches)

    def loss_fn(batch):
        return loss_of(model)(on(device, (torch.from_numpy(batch[0].numpy()), batch[1])))

    assert probe_accordance(model.to(device), loss_fn, batches).accordance == pytest.approx(
        expected
    )


@only_mps
def test_a_probe_waits_three_times_at_most_for_a_class_of_a_batch(device):
    model = make_bert().to(device)

    def loss_fn(batch):  # given a mask, transformers waits once itself
        return model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss

    waits = waits_of(lambda: probe_accordance(model, loss_fn, bert_loader()))
    assert 0 < waits <= 3 * 2 * 8 + 2  # two more passes check that loss_fn uses its batch


@pytest.mark.parametrize("level", [1.0, "auto"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_step_never_waits_and_its_metrics_wait_once(device, level, is_fused):
    model, batch = make_model().to(device), on(device, make_batch([0, 1, 2]))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, fused=is_fused), []
    flooding = Flooding(model, level, loss_fn=loss_of(model), batches=[batch] * 2, probe_every=99)

    def step():
        optimizer.zero_grad()
        losses.append(loss_of(model)(batch))
        flooding(losses[-1]).backward()
        optimizer.step()

    waits = [waits_of(step) for _ in range(12)]
    assert sum(waits) == 0
    metrics = {}
    assert waits_of(lambda: metrics.update(flooding.metrics())) == 1
    values = [loss.item() for loss in losses]
    assert metrics["raw_loss"] == pytest.approx(sum(values) / 12)
    assert metrics["reversed_share"] == (level == 1) * sum(v < 1 for v in values) / 12
    assert level == "auto" or any(a < b for a, b in itertools.pairwise(values))
