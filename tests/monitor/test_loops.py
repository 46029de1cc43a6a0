"""The monitor in the loops that people write: what it reports, and that it changes nothing."""

import contextlib
import copy
import gc
import statistics
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from floodingx_ext import AccordanceMonitor, AccordanceTracker, Flooding, accordance, combine, flood
from floodingx_ext._monitor import outer_products, step
from tests import reference
from tests.models import assert_same_grads, loss_of, make_batch, make_model
from tests.monitor.helpers import Net, check, masked_gradients, mean_cosine

LABELS = [0, 1, 2, 1, 0, 0, 2, 1]


def class_gradients_of(model, batch):
    logits = model(batch[0])
    return masked_gradients(model, [logits], F.cross_entropy(logits, batch[1]), batch[1])


def expected(model, *batches):
    return mean_cosine(class_gradients_of(model, [*map(torch.cat, zip(*batches, strict=True))]))


def watch(monitor, model, batch, **options):
    model.zero_grad()
    with monitor(batch[1], **options):
        loss_of(model)(batch).backward()


def near(value, tolerance=1e-5):
    return pytest.approx(value, abs=tolerance)


def test_metrics_cover_the_steps_since_the_last_call():
    model = make_model()
    monitor = AccordanceMonitor(model, groups="layers", class_pairs=True)
    batches = [make_batch(labels) for labels in (LABELS, [0, 1, 1], [2, 2], [1, 0, 0], [2, 0])]
    batches[-1][0][0, 0] = torch.inf
    for batch in batches:
        watch(monitor, model, batch)
    found = [class_gradients_of(model, batches[i]) for i in (0, 1, 3)]
    values = list(map(mean_cosine, found))
    assert monitor.metrics() == {
        "accordance": near(statistics.mean(values)),
        "standard_error": near(statistics.stdev(values) / 3**0.5),
        "measured_steps": 3,
        "skipped_steps": 2,
        "accordance/0": near(statistics.mean(mean_cosine([g[:2] for g in s]) for s in found)),
        "accordance/3": near(statistics.mean(mean_cosine([g[2:] for g in s]) for s in found)),
    }
    assert monitor.class_pairs[1][0] == near(statistics.mean(mean_cosine(s[:2]) for s in found))
    assert monitor.class_pairs[1][2] == near(mean_cosine(found[0][1:]))
    assert monitor.metrics() == {"measured_steps": 0, "skipped_steps": 0}


def test_kept_gradients_feed_the_other_functions():
    model, batches = make_model(), [make_batch(LABELS), make_batch([1, 1]), make_batch([0, 2, 0])]
    monitor, tracker = AccordanceMonitor(model, keep_gradients=True), AccordanceTracker()
    for batch in batches:
        watch(monitor, model, batch)
        tracker.update(monitor.grads, monitor.labels)
    assert monitor.labels == [0, 2]
    assert accordance(monitor.grads, monitor.labels) == near(expected(model, batches[-1]))
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(combine(monitor.grads, [1, 1]), grads)
    flat = reference.flatten([g for batch in batches for g in class_gradients_of(model, batch)])
    assert tracker.compute() == near(reference.accordance(flat, [0, 1, 2, 1, 0, 2], "aaabcc"))


@pytest.mark.parametrize("options", [{}, {"denoise": True}])
def test_each_class_has_its_norm_without_the_scalers_factor(options):
    model, scaler, norms = make_model(), torch.amp.GradScaler("cpu", growth_interval=1), []
    monitor, optimizer = AccordanceMonitor(model, **options), torch.optim.SGD(model.parameters())
    for weight in torch.tensor([1.0, 3.0, 2.0]):  # a weight of the loss looks just like that factor
        batch = make_batch(LABELS)
        norms.append(weight * reference.flatten(class_gradients_of(model, batch)).norm(dim=1))
        optimizer.zero_grad()
        with monitor(LABELS):
            scaler.scale(loss_of(model)(batch) * weight).backward()
        scaler.step(optimizer)
        scaler.update()
    monitor.metrics()
    assert monitor.class_norms == near(dict(enumerate(torch.stack(norms).mean(0).tolist())))


def test_labels_may_be_any_groups_and_parameters_any_part():
    model, (x, y) = make_model(), make_batch(LABELS)
    monitor = AccordanceMonitor(model, parameters="3")
    with monitor(["news", "blog"] * 4):
        loss_of(model)((x, y)).backward()
    logits = model(x)
    found = masked_gradients(model, [logits], F.cross_entropy(logits, y), [0, 1] * 4)
    assert monitor.metrics()["accordance"] == near(mean_cosine([grads[2:] for grads in found]))


@pytest.mark.parametrize(
    "use",
    [
        lambda view: view.copy_(torch.ones(2, 6)),
        lambda view: view.__setitem__(0, 1.0),
        lambda view: F.linear(torch.ones(6), view),
        lambda view: torch.ones(3, 2, 6) * view,
    ],
)
def test_a_view_whose_node_torch_would_refuse_to_show_is_left_alone(use):
    model, batch = make_model(), make_batch(LABELS)
    monitor = AccordanceMonitor(model)
    with monitor(LABELS):
        with torch.no_grad():
            use(model[0].weight[:2].mul_(2))
        loss_of(model)(batch).backward()
    assert monitor.metrics()["accordance"] == near(expected(model, batch))


def test_a_layer_that_is_unfrozen_later_is_watched_from_then_on():
    model, batch = make_model(), make_batch(LABELS)
    model[0].requires_grad_(False)
    monitor = AccordanceMonitor(model)
    for _ in range(2):
        watch(monitor, model, batch)
        assert monitor.metrics()["accordance"] == near(expected(model, batch))
        model[0].requires_grad_(True)


def test_other_steps_are_bit_for_bit_and_see_no_torch_function_mode():
    model, plain, batch = make_model(0.5), make_model(0.5), make_batch(LABELS)
    monitor = AccordanceMonitor(model, every=3, keep_gradients=True)
    for number in range(7):
        for module in (plain, model):
            module.zero_grad()
            torch.manual_seed(number)
            with monitor(batch[1]) if module is model else contextlib.nullcontext():
                is_watched = torch.overrides.has_torch_function((batch[0],))
                loss_of(module)(batch).backward()
        assert is_watched == bool(monitor.grads) == (number % 3 == 0)
        assert_same_grads(model, plain, **{} if is_watched else {"rtol": 0, "atol": 0})
    assert monitor.metrics()["measured_steps"] == 3


def zero_by_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


CLEARINGS = [nn.Module.zero_grad, lambda model: model.zero_grad(set_to_none=False), zero_by_data]


@pytest.mark.parametrize("clear", CLEARINGS)
@pytest.mark.parametrize("way", ["found", "stated", "kept"])
def test_accumulated_micro_batches_form_one_step(clear, way):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    monitor, values = AccordanceMonitor(model, every=2, keep_gradients=way == "kept"), []
    for _ in range(5):
        batches = [make_batch(labels) for labels in ([0, 1, 0], [1, 1, 1], [2, 0, 1])]
        values.append(expected(model, *batches))
        clear(model)
        for batch in batches:
            with monitor(batch[1], ends_step=batch is batches[-1] if way == "stated" else None):
                (loss_of(model)(batch) / 3).backward()
        optimizer.step()
    metrics, lost = monitor.metrics(), int(way == "found")
    assert metrics["accordance"] == near(statistics.mean(values[2 * lost :: 2]))
    assert (metrics["measured_steps"], metrics["skipped_steps"]) == (3 - lost, lost)


@pytest.mark.parametrize("clear", CLEARINGS)
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("update", ["fused", "by hand"])
def test_ordinary_steps_are_never_joined(clear, is_inside, update):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    monitor, values = AccordanceMonitor(model), []
    for batch in [make_batch(LABELS) for _ in range(4)]:
        values.append(expected(model, batch))
        if not is_inside:
            clear(model)
        with monitor(batch[1]):
            loss = loss_of(model)(batch)
            if is_inside:
                clear(model)
            loss.backward()
        if update == "fused":
            optimizer.step()
        for parameter in model.parameters() if update == "by hand" else ():
            parameter.data -= 0.1 * parameter.grad
    metrics = monitor.metrics()
    assert (metrics["accordance"], metrics["measured_steps"]) == (near(statistics.mean(values)), 4)


@pytest.mark.parametrize("trained", [slice(0, 1), slice(3, 4)])
@pytest.mark.parametrize("update", ["fused", "by hand"])
@pytest.mark.parametrize("clear", CLEARINGS)
def test_parameters_that_the_optimizer_lacks_do_not_join_steps(trained, update, clear):
    model = make_model()
    optimizer = torch.optim.SGD(model[trained].parameters(), 0.1, fused=True)
    monitor, values = AccordanceMonitor(model), []
    for batch in [make_batch(LABELS) for _ in range(5)]:
        values.append(expected(model, batch))
        clear(model[trained])
        with monitor(batch[1]):
            loss_of(model)(batch).backward()
        if update == "fused":
            optimizer.step()
        for parameter in model[trained].parameters() if update == "by hand" else ():
            parameter.data -= 0.1 * parameter.grad
    metrics = monitor.metrics()
    assert (metrics["accordance"], metrics["measured_steps"]) == (near(statistics.mean(values)), 5)


FLOODS = {
    "Flooding": lambda model, loss, level: Flooding(model, level)(loss),
    "flood, scaled": lambda _, loss, level: 64 * flood(loss, level) / 3,
    "a level in a tensor": lambda _, loss, level: flood(loss, torch.tensor(level)),
    "by hand": lambda _, loss, level: (loss - level).abs() + level,
    "with a penalty": lambda model, loss, level: flood(loss, level) + model[0].weight.norm(),
}


@pytest.mark.parametrize("name", FLOODS)
@pytest.mark.parametrize("is_coupled", [False, True])
def test_kept_gradients_are_those_of_the_raw_loss(name, is_coupled):
    model = make_model().append(nn.BatchNorm1d(3).train(is_coupled))
    batches = [make_batch(LABELS) for _ in range(3)]
    monitor, tracker = AccordanceMonitor(model, keep_gradients=True), AccordanceTracker()
    for batch, level in zip(batches, [9.0, 0.01, 9.0], strict=True):
        model.zero_grad()
        with monitor(batch[1]):
            FLOODS[name](model, loss_of(model)(batch), level).backward()
        tracker.update(monitor.grads, monitor.labels)
    flat = reference.flatten([g for batch in batches for g in class_gradients_of(model, batch)])
    assert tracker.compute() == near(reference.accordance(flat, [0, 1, 2] * 3, "aaabbbccc"))


def test_two_backward_passes_in_one_block_add_up():
    model, (x, y) = make_model(), make_batch(LABELS)
    monitor = AccordanceMonitor(model)
    for _ in range(2):
        model.zero_grad()
        with monitor(y):
            for shift in (0, 1):
                loss_of(model)((x + shift, y)).backward()
    metrics = monitor.metrics()
    assert metrics["accordance"] == near(expected(model, (x, y), (x + 1, y)))
    assert metrics["skipped_steps"] == 1


def two_heads():
    def forward(self, x):
        hidden = self.body(x).tanh()
        return {"logits": self.head(hidden), "more": [self.other(hidden)]}

    return Net(forward, body=nn.Linear(6, 5), head=nn.Linear(5, 3), other=nn.Linear(5, 4))


def test_any_loss_on_several_outputs_and_calls_with_a_penalty():
    x, y = make_batch(LABELS)

    def run(model):
        first, second = model(x.double()), model(x.double() + 1)
        outputs = [first["logits"], first["more"][0], second["more"][0]]
        contrastive = F.cross_entropy(outputs[1] @ outputs[2].T, torch.arange(8))
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        weights = torch.tensor([1.0, 2.0, 5.0]).double()
        return outputs, F.cross_entropy(outputs[0], y, weights) + contrastive + penalty

    check(two_heads(), run, y)


def test_an_output_that_feeds_another_counts_only_what_the_loss_gives_it():
    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden - hidden.mean(0)), hidden, hidden.clone()

    x, y = make_batch(LABELS)

    def run(model):
        logits, hidden, separate = model(x.double())
        is_watched = torch.overrides.has_torch_function((x,))
        used = hidden if is_watched else separate
        return [logits, used], F.cross_entropy(logits, y) + used.square().mean()

    check(Net(forward, body=nn.Linear(6, 5), head=nn.Linear(5, 3)), run, y, slow=["body"])


@pytest.mark.parametrize("is_coupled", [False, True])
def test_a_hook_on_an_output_acts_once_and_retained_gradients_stay_right(is_coupled):
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3).train(is_coupled)).double()
    (x, y), retained = make_batch(LABELS), []
    weights = torch.arange(1.0, 9.0)[:, None]
    monitor = AccordanceMonitor(model)
    for block in (monitor(y), contextlib.nullcontext()):
        with block, model[0].register_forward_hook(lambda *call: retained.append(call[2])):
            logits = model(x.double())
            retained[-1].retain_grad()
            logits.register_hook(lambda grad: grad * weights)
            F.cross_entropy(logits, y).backward()
    torch.testing.assert_close(retained[0].grad, retained[1].grad)
    logits = model(x.double())
    loss = F.cross_entropy(logits, y, reduction="none") @ weights.double()
    wanted = mean_cosine(masked_gradients(model, [logits], loss, y))
    assert monitor.metrics()["accordance"] == near(wanted, 1e-9)


def test_parts_of_the_model_that_are_called_on_their_own():
    x, y = make_batch(LABELS)

    def run(model):
        logits = model[3](model[0](x.double()).relu_())
        return [logits], F.cross_entropy(logits, y)

    check(make_model().double(), run, y)


def test_adversarial_steps_and_gradient_penalties_take_torchs_own_derivatives():
    model, plain, (x, y) = make_model().double(), make_model().double(), make_batch(LABELS)
    monitor = AccordanceMonitor(model)
    for module, block in (plain, contextlib.nullcontext()), (model, monitor(y)):
        with block:
            inputs = x.double().requires_grad_()
            loss_of(module)((inputs, y)).backward(inputs=[inputs])
            loss = loss_of(module)((inputs + 0.1 * inputs.grad.sign(), y))
            (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
            loss.backward(retain_graph=True)
        (10 * slope.square().sum()).backward()
    assert_same_grads(model, plain, rtol=0, atol=1e-12)
    assert monitor.metrics()["measured_steps"] == 1


@pytest.mark.parametrize("level", [0.0, 9.0, "auto"])
def test_flooding_inside_the_block(level):
    model, plain, batches = make_model(), make_model(), [make_batch(LABELS) for _ in range(3)]
    monitor = AccordanceMonitor(model)
    for module, block in (plain, contextlib.nullcontext()), (model, monitor(LABELS)):
        flooding = Flooding(module, level, loss_fn=loss_of(module), batches=batches, probe_every=1)
        with block:
            flooding(loss_of(module)(batches[0])).backward()
    assert_same_grads(model, plain)
    assert monitor.metrics()["accordance"] == near(expected(model, batches[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("covers_backward", [False, True])
def test_autocast_and_a_scaler(dtype, covers_backward):
    layers = [nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 1), nn.Flatten(), nn.LayerNorm(6)]
    model, batch = nn.Sequential(*layers, make_model()), make_batch(LABELS)
    plain, monitor = copy.deepcopy(model), AccordanceMonitor(model)
    for scale in (2.0**127, 64.0):
        for module, block in (plain, contextlib.nullcontext()), (model, monitor(LABELS)):
            module.zero_grad()
            with block, torch.autocast("cpu", dtype, enabled=covers_backward):
                with torch.autocast("cpu", dtype):
                    loss = loss_of(module)(batch) * 64
                torch.amp.GradScaler("cpu", init_scale=scale).scale(loss).backward()
    size = max(parameter.grad.abs().max().item() for parameter in plain.parameters())
    assert_same_grads(model, plain, rtol=0, atol=size * 2 * torch.finfo(dtype).eps)
    wanted = {"accordance": near(expected(model, batch), 0.02)}
    assert monitor.metrics() == {**wanted, "measured_steps": 1, "skipped_steps": 1}


@pytest.mark.parametrize("use", [lambda m, x: x + m.w, lambda m, x: x * (1 + m.w)])
def test_a_forks_float16_part_that_overflows_does_not_spoil_the_step(use):
    model, seeds = Net(use, w=torch.zeros(1)).half(), torch.tensor([[4e4], [4e4], [-4e4], [-3e4]])
    monitor = AccordanceMonitor(model)
    with monitor([0, 0, 1, 1]):
        model(torch.ones(4, 1).half()).backward(seeds.half())
    assert monitor.metrics()["accordance"] == near(-1)
    assert monitor.class_norms == pytest.approx({0: 8e4, 1: 7e4}, rel=1e-3)
    assert "masked" not in monitor.explain()


def test_a_float16_part_that_overflows_does_not_spoil_the_step():
    model, y = nn.Linear(1, 1, bias=False), torch.tensor([0, 0, 1, 1])
    monitor = AccordanceMonitor(model)
    with monitor(y), torch.autocast("cpu", torch.float16):
        model(torch.ones(4, 1)).backward(torch.tensor([[4e4], [4e4], [-4e4], [-3e4]]).half())
    assert model.weight.grad.item() == near(1e4, 16)


@pytest.mark.parametrize("kind", ["linear", "convolution", "masked"])
def test_opposed_float16_parts_are_measured_wherever_the_step_trains(kind):
    model = {
        "linear": nn.Linear(1, 1),
        "convolution": nn.Sequential(nn.Unflatten(1, (1, 1)), nn.Conv1d(1, 1, 1), nn.Flatten()),
        "masked": Net(lambda m, x: x @ m.w, w=torch.ones(1, 1)).float(),
    }[kind]
    monitor = AccordanceMonitor(model)
    with monitor([0, 1, 0, 1]):
        with torch.autocast("cpu", torch.float16):
            result = model(torch.ones(4, 1))
        result.backward(torch.tensor([[4e4], [-4e4], [4e4], [-3e4]]).half())
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert monitor.metrics() == {"accordance": near(-1), "measured_steps": 1, "skipped_steps": 0}


@pytest.mark.parametrize("kind", ["linear", "convolution", "narrow scale"])
def test_opposed_bfloat16_parts_leave_the_gradient_as_exact_as_unwatched(kind):
    model = {
        "linear": nn.Linear(4, 64),
        "convolution": nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 64, 1), nn.Flatten()),
        "narrow scale": Net(lambda m, x: x[:, :1] * m.w, w=torch.ones(64)).bfloat16(),
    }[kind]
    x, y = 1 + 0.02 * torch.randn(256, 4), torch.arange(256) % 2
    seed = ((1 - 2 * y[:, None]) + 0.02 * torch.randn(256, 64)).bfloat16()
    plain, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    exact((x if kind == "narrow scale" else x.bfloat16()).double()).backward(seed.double())
    for module, block in (plain, contextlib.nullcontext()), (model, AccordanceMonitor(model)(y)):
        with block, torch.autocast("cpu", torch.bfloat16):
            result = module(x)
            result.backward(seed.to(result.dtype))
    for own, unwatched, right in zip(*(m.parameters() for m in (model, plain, exact)), strict=True):
        assert (own.grad - right.grad).norm() <= 1.05 * (unwatched.grad - right.grad).norm()


@pytest.mark.parametrize("cost", [-1e9, 1e9])
def test_a_well_fitted_class_keeps_its_direction(monkeypatch, cost):
    monkeypatch.setattr(outer_products, "_COST_OF_A_PART", cost)
    model, (x, y) = make_model(), make_batch(LABELS)
    monitor = AccordanceMonitor(model)
    with monitor(y):
        losses = F.cross_entropy(model(x), y, reduction="none")
        (losses @ torch.tensor([1e-30, 1e-28, 1e-29])[y]).backward()
    logits = model.double()(x.double())
    loss = F.cross_entropy(logits, y, torch.tensor([1, 100, 10.0]).double())
    wanted = mean_cosine(masked_gradients(model, [logits], loss, y))
    assert monitor.metrics()["accordance"] == near(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wrapped", "in place", "function"])
def test_a_compiled_model_runs_uncompiled_on_measured_steps(way):
    torch._dynamo.reset()
    model, batch, calls = make_model(), make_batch(LABELS), []

    def backend(graph, _):
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    wanted = expected(model, batch)
    if way == "in place":
        model.compile(backend=backend)
    target = model if way == "wrapped" else lambda x: model(x)
    compiled = model if way == "in place" else torch.compile(target, backend=backend)
    monitor = AccordanceMonitor(compiled if way == "wrapped" else model, every=2)
    for number in range(4):
        model.zero_grad()
        with monitor(batch[1]):
            loss_of(compiled)(batch).backward()
        assert way == "in place" or len(calls) == (number + 1) // 2
    assert monitor.metrics()["accordance"] == near(wanted)


def test_nothing_is_held_or_left_after_a_block_even_if_it_fails():
    model, batch, hidden = make_model(), make_batch(LABELS), []
    monitor = AccordanceMonitor(model)
    gc.disable()
    try:
        with model[3].register_forward_hook(
            lambda *c: hidden.extend(map(weakref.ref, (*c[1], c[2])))
        ):
            with pytest.raises(RuntimeError, match="shapes"), monitor(LABELS):
                model(model(batch[0]))
            with monitor(LABELS), torch.no_grad():
                model(batch[0])
            watch(monitor, model, batch)
        assert [tensor() for tensor in hidden[2:]] == [None] * 4
    finally:
        gc.enable()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    wanted = {"accordance": near(expected(model, batch)), "measured_steps": 1, "skipped_steps": 2}
    assert monitor.metrics() == wanted


class Hidden(torch.autograd.Function):
    """Adds to a weight's .grad by itself, as fused and reversible layers do."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.layer.weight.grad = torch.ones_like(ctx.layer.weight)
        return grad, None


def net(forward):
    return Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 3))


def by_call(model, x):
    return model(x).square().mean()


REFUSED = {
    "reentrant": (
        lambda m, x: m.last(checkpoint(m.first, x.requires_grad_(), use_reentrant=True)),
        by_call,
        "use_reentrant=False",
    ),
    "hidden": (
        lambda m, x: m.last(Hidden.apply(x.requires_grad_(), m.first)),
        by_call,
        "'first.weight' got a gradient",
    ),
    "only a loss": (lambda m, x: m.last(x).sum(), by_call, "such as its logits"),
    "other rows": (lambda m, x: m.last(x)[:5], by_call, r"8 values.*\(5, 8, 3\)"),
    "flattened": (lambda m, x: m.last(x).flatten(0, 1), by_call, "rows first"),
    "time first": (
        lambda m, x: m.last(m.first(x.transpose(0, 1)).cumsum(0)),
        by_call,
        "rows first",
    ),
    "view changed in place": (
        lambda m, x: m.last(x)[:, 0],
        lambda model, x: model(x).div_(2).sum(),
        "changed in place",
    ),
    "forward called directly": (
        lambda m, x: F.linear(m.first(x), m.last.weight),
        lambda model, x: model.forward(x).sum(),
        r"'last.weight'.*model\(x\)",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_split_is_refused(name):
    forward, loss_fn, message = REFUSED[name]
    model = net(forward)
    with pytest.raises(ValueError, match=message), AccordanceMonitor(model)(LABELS):
        loss_fn(model, torch.randn(8, 8, 8).double()).backward()


def test_both_passes_must_be_inside_the_block():
    model, batch = make_model(), make_batch(LABELS)
    monitor, loss = AccordanceMonitor(model), loss_of(model)(batch)
    with pytest.raises(ValueError, match="not called inside"), monitor(LABELS):
        loss.backward()
    with monitor(LABELS):
        loss = loss_of(model)(batch)
    with pytest.raises(RuntimeError, match=r"backward\(\) inside the block"):
        loss.backward()


def test_bad_arguments(monkeypatch):
    model, batch = make_model(), make_batch(LABELS)
    with pytest.raises(ValueError, match="every must be at least 1"):
        AccordanceMonitor(model, every=0)
    with pytest.raises(ValueError, match="covers nothing"):
        AccordanceMonitor(model, groups={"head": "classifier"})
    monitor = AccordanceMonitor(model)
    with pytest.raises(ValueError, match="keep_gradients=True"):
        _ = monitor.grads
    with pytest.raises(TypeError, match=r"labels\[0\].*argmax"), monitor(torch.eye(3) / 2):
        pass
    with pytest.raises(RuntimeError, match="nest"), monitor(LABELS), monitor(LABELS):
        pass
    with pytest.raises(TypeError, match="trust must be a dict"):
        AccordanceMonitor(model, trust=["Reversal"])
    with pytest.raises(ValueError, match=r"trust\['Reversal'\] must be"):
        AccordanceMonitor(model, trust={"Reversal": True})
    monkeypatch.setattr(step, "_BYTES_WORTH_A_CHECK", 0)
    monkeypatch.setattr(step, "available_bytes", lambda _: 1000)
    with pytest.raises(MemoryError, match="each of 3 classes"):
        watch(AccordanceMonitor(model, keep_gradients=True), model, batch)
