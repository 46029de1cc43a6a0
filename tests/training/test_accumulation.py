"""``Flooding`` refuses a sign for each micro-batch, and nothing else."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from floodingx_ext import AccordanceMonitor, Flooding, accordance, class_gradients, flood
from tests.models import assert_same_grads, loss_of, make_batch, make_model, rows_loss


@pytest.mark.parametrize("level", [0.1, "auto"])
@pytest.mark.parametrize(
    ("is_fused", "set_to_none", "plain_steps"),
    [
        *itertools.product([False, True], [False, True], [0, 1]),
        (False, False, 99),
        (True, True, 99),
    ],
)
def test_accumulating_flooded_losses_is_refused(level, set_to_none, plain_steps, is_fused):
    model, batch = make_model(), make_batch([0, 1])
    optimizer = torch.optim.AdamW(model.parameters(), fused=is_fused)
    flooding = Flooding(model, level, loss_fn=loss_of(model), batches=[batch] * 2, probe_every=999)

    def steps(count, micro_batches):
        for _ in range(count):
            for _ in range(micro_batches):
                (flooding(loss_of(model)(batch)) / micro_batches).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    steps(plain_steps, 1)
    with pytest.raises(RuntimeError, match="reverse_gradients"):
        steps(2 if plain_steps else 1, 2)


def test_a_sum_of_flooded_losses_is_refused():
    model = make_model()
    flooding = Flooding(model, 0.1)
    total = sum(flooding(loss_of(model)(make_batch([0, 1]))) for _ in range(2))
    with pytest.raises(RuntimeError, match="reverse_gradients"):
        total.backward()


def with_optimizer(part=slice(None), scale=1.0, set_to_none=False, **options):
    def loop(model, loss):
        optimizer = torch.optim.AdamW(model[part].parameters(), **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        for _ in range(12):
            value = loss()
            optimizer.zero_grad(set_to_none)
            scaler.scale(50 * value).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scale == 1 or scaler.get_scale() < scale / 2

    return loop


def frozen_last_layer(model, loss):
    model[3].requires_grad_(False)
    with_optimizer(fused=True)(model, loss)


def by_hand_on_the_head(model, loss):
    for rate in (0, 0, 0, 0.1, 0.1):
        loss().backward()
        for parameter in model[3].parameters():
            parameter.data -= rate * parameter.grad
            parameter.grad.data.zero_()


def line_search(model, loss):
    optimizer = torch.optim.LBFGS(model[3].parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad(set_to_none=False)
        (value := loss()).backward()
        return value

    for _ in range(3):
        optimizer.step(closure)


def with_other_calls(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        value = loss()
        value.backward(retain_graph=True)
        value.backward()
        with torch.no_grad():
            loss(), loss()
        loss(), loss()
        optimizer.step()


def without_dot_grad(model, loss):
    model[0].weight.grad = torch.ones_like(model[0].weight)
    for _ in range(4):
        torch.autograd.grad(loss(), list(model.parameters()))


def an_optimizer_for_each_layer(model, loss):
    optimizers = [torch.optim.AdamW(model[i].parameters(), fused=True) for i in (0, 3)]
    for optimizer in optimizers * 3:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


CORRECT_LOOPS = {
    "plain": with_optimizer(),
    "fused": with_optimizer(fused=True),
    "a rate of 0": with_optimizer(fused=True, lr=0.0),
    "skipped steps": with_optimizer(scale=2.0**127),
    "skipped steps, cleared to None": with_optimizer(scale=2.0**127, set_to_none=True),
    "an optimizer of the head alone": with_optimizer(slice(3, 4), 2.0**127, fused=True, lr=0.0),
    **{
        loop.__name__: loop
        for loop in (
            frozen_last_layer,
            by_hand_on_the_head,
            line_search,
            with_other_calls,
            without_dot_grad,
            an_optimizer_for_each_layer,
        )
    },
}


@pytest.mark.parametrize("name", CORRECT_LOOPS)
def test_a_correct_loop_trains_as_with_flood(name):
    model, plain, batch = make_model(), make_model(), make_batch([0, 1])
    flooding = Flooding(model, 0.9)
    CORRECT_LOOPS[name](model, lambda: flooding(loss_of(model)(batch)))
    CORRECT_LOOPS[name](plain, lambda: flood(loss_of(plain)(batch), 0.9))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("level", [0.1, 5.0])
@pytest.mark.parametrize("plain_steps", [0, 5])
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_reversing_after_each_micro_batch_is_refused(level, plain_steps, is_fused, set_to_none):
    model, batch = make_model(), make_batch([0, 1])
    optimizer, flooding = (
        torch.optim.AdamW(model.parameters(), fused=is_fused),
        Flooding(model, level),
    )

    def micro_batch():
        (loss := loss_of(model)(batch)).backward()
        flooding.reverse_gradients(loss.item())
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    for _ in range(plain_steps):
        micro_batch()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    micro_batch()
    with pytest.raises(RuntimeError, match="once before the step"):
        micro_batch()


OTHER_CALLS = ("with_other_calls", "without_dot_grad")


@pytest.mark.parametrize("name", [name for name in CORRECT_LOOPS if name not in OTHER_CALLS])
def test_a_correct_loop_that_reverses_trains_as_with_flood(monkeypatch, name):
    model, plain, batch = make_model(), make_model(), make_batch([0, 1])
    CORRECT_LOOPS[name](plain, lambda: flood(loss_of(plain)(batch), 0.9))
    flooding, backward, losses = Flooding(model, 0.9), torch.Tensor.backward, []

    def loss():
        losses.append(loss_of(model)(batch))
        return losses[-1] + (flood(losses[-1], 0.9) - losses[-1]).detach()  # for the line search

    def backward_and_reverse(value):
        backward(value)
        flooding.reverse_gradients(losses[-1])

    monkeypatch.setattr(torch.Tensor, "backward", backward_and_reverse)
    CORRECT_LOOPS[name](model, loss)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("set_to_none", [False, True])
def test_monitored_micro_batches_may_follow_a_skipped_step(set_to_none):
    model, plain, batch = make_model(), make_model(), make_batch([0, 1])
    flooding, monitor = Flooding(model, 5.0), AccordanceMonitor(model)
    for _ in range(3):
        model.zero_grad(set_to_none)
        for _ in range(2):
            with monitor(batch[1]):
                (loss := loss_of(model)(batch) / 2).backward()
        flooding.reverse_gradients(2 * loss)
    (-loss_of(plain)(batch)).backward()
    assert_same_grads(model, plain)
    expected = accordance(class_gradients(rows_loss(plain, batch), plain, batch[1]).grads, [0, 1])
    assert monitor.metrics()["accordance"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("is_skipped", [False, True])
def test_other_passes_may_follow_the_sign(is_skipped):
    model, plain, batch = make_model(), make_model(), make_batch([0, 1])
    flooding, optimizer = Flooding(model, 5.0), torch.optim.SGD(model.parameters(), 0)
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        (loss := loss_of(model)(batch)).backward()
        flooding.reverse_gradients(loss)
        torch.autograd.grad(loss_of(model)(batch), list(model.parameters()))
        model[0].weight.square().sum().backward()
        if not is_skipped:
            optimizer.step()
    (plain[0].weight.square().sum() - loss_of(plain)(batch)).backward()
    assert_same_grads(model, plain)


OWN_PARAMETERS = {
    "a temperature": lambda z, y, own: F.cross_entropy(z / own[0], y),
    "class centres": lambda z, y, own: (z - own[y, None]).square().mean(),
    "a task's uncertainty": lambda z, y, own: F.cross_entropy(z, y) / own[1] + own[1].log(),
}


def step_with_own_parameter(name, finish, is_shared=True):
    model, (x, y), own = make_model(), make_batch([0, 1, 2]), nn.Parameter(torch.ones(3))
    groups = [[*model.parameters(), own]] if is_shared else [model.parameters(), [own]]
    finish(OWN_PARAMETERS[name](model(x), y, own), model, own)
    for group in groups:
        torch.optim.SGD(group, 0.1).step()
    return [*model.parameters(), own]


@pytest.mark.parametrize("name", OWN_PARAMETERS)
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("seen_in", ["graph", "module"])
def test_a_parameter_of_the_loss_is_reversed_too(name, is_shared, seen_in):
    def reverse(loss, model, own):
        loss.backward()
        if seen_in == "module":
            model, loss = nn.ModuleList([model, nn.ParameterList([own])]), loss.item()
        assert Flooding(model, 9.0).reverse_gradients(loss)

    expected = step_with_own_parameter(name, lambda loss, *_: (-loss).backward())
    torch.testing.assert_close(step_with_own_parameter(name, reverse, is_shared), expected)


@pytest.mark.parametrize("name", OWN_PARAMETERS)
@pytest.mark.parametrize("level", [0.01, 9.0])
def test_a_stepped_parameter_that_cannot_be_reversed_is_refused(name, level):
    def reverse(loss, model, _):
        loss.backward()
        Flooding(model, level).reverse_gradients(loss.item())

    with pytest.raises(RuntimeError, match=r"of shape \(3,\).*ModuleList"):
        step_with_own_parameter(name, reverse)
