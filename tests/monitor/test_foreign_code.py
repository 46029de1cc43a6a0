"""Functions and hooks run once, in the loop's own pass, and every step is checked."""

import contextlib
import copy
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from floodingx_ext import AccordanceMonitor
from floodingx_ext._monitor import layers
from tests.models import assert_same_grads, make_batch
from tests.monitor.foreign import Counting, Flipping, Overwriting, Reversal
from tests.monitor.helpers import Net, advised, check, classify, refusal

torch.manual_seed(0)
X, Y = make_batch([0, 1, 2, 1, 0, 0, 2, 1])
X = X.double()
RUN = classify(X, labels=Y)


def around(operation, is_coupled=False, **parts):
    def forward(self, x):
        return self.last(self.norm(operation(self, self.first(x))).tanh())

    norm = nn.BatchNorm1d(5) if is_coupled else nn.Identity()
    return Net(forward, first=nn.Linear(6, 5), norm=norm, last=nn.Linear(5, 3), **parts)


def late_refusal(model, match, run=RUN, **options):
    """Return the error of a step that is refused after the loop's pass, which is the plain one."""
    plain, model = copy.deepcopy(model), copy.deepcopy(model)
    run(plain)[1].backward()
    monitor = AccordanceMonitor(model, keep_gradients=True, **options)
    with pytest.raises(ValueError, match=match) as caught, monitor(Y):
        run(model)[1].backward()
    assert_same_grads(model, plain)
    assert not monitor.grads
    assert monitor.metrics() == {"measured_steps": 0, "skipped_steps": 1}
    return caught.value


class AddBackward0(Flipping):
    """Has the name of an operation of torch."""


class LigerSiLUMulFunction(Flipping):
    """Has the name of a Function of Liger."""


@pytest.mark.parametrize("kind", [Reversal, Flipping, AddBackward0, LigerSiLUMulFunction])
def test_an_unknown_function_is_refused_and_each_way_on_works(kind):
    model = around(lambda _, x: kind.apply(x))
    error = refusal(model, RUN, Y, f"'first.weight', 'first.bias'.*backward of {kind.__name__}")
    check(model, RUN, Y, slow=["first"], **advised(error, "trust"))
    check(model, RUN, Y, **advised(error, "parameters"))
    if kind is Reversal:
        check(model, RUN, Y, **advised(error, "trust", 1))


def test_one_class_meets_the_same_refusal():
    refusal(around(lambda _, x: Reversal.apply(x)), RUN, [0] * 8, "Reversal")


def test_a_function_that_writes_over_what_it_saved_never_changes_the_step():
    model = around(lambda _, x: Overwriting.apply(x * 1))
    error = late_refusal(
        model, "'first.weight'.*do not add up", trust={"Overwriting": "repeatable"}
    )
    assert "Overwriting probably writes over its saved tensors" in str(error)

    def in_torch(model):
        logits = model.last(model.first(X).sin().tanh())
        return [logits], F.cross_entropy(logits, Y)

    check(model, RUN, Y, reference_run=in_torch, trust={"Overwriting": "rowwise"})
    coupled = around(lambda _, x: Overwriting.apply(x * 1), is_coupled=True)
    refusal(coupled, RUN, Y, "Overwriting again", trust={"Overwriting": "rowwise"})


class Doubling(torch.autograd.Function):
    backward = staticmethod(lambda ctx, grad: 2 * grad)

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


@torch.library.custom_op("floodingx_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_autograd(lambda ctx, grad: 3 * grad)


def packed(_, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda held: held[0]):
        return (x - x.mean(0)).sin()


HIDDEN = {
    "in place on a view": lambda _, x: (own := x * 1, Doubling.apply(own[:, :2]))[0],
    "a custom operator": lambda _, x: triple(x),
    "hooks on saved tensors": packed,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_foreign_code_in_other_forms_is_refused_too(name):
    model = around(HIDDEN[name])
    error = refusal(model, RUN, Y, "does not know that code")
    check(model, RUN, Y, slow=["first"], **advised(error, "trust"))


@pytest.mark.parametrize("is_coupled", [False, True])
def test_the_losss_backward_runs_once(is_coupled):
    model, calls = around(lambda _, x: x, is_coupled), []
    with AccordanceMonitor(model)(Y):
        F.cross_entropy(Counting.apply(model(X), calls), Y).backward()
    assert len(calls) == 1


def observe(model, calls):
    def note(*arguments):
        calls.append(copy.deepcopy(arguments[-1]))

    def on_result(_, __, result):
        result.register_hook(note)
        result.grad_fn.register_prehook(note)
        result.grad_fn.register_hook(lambda inputs, _: note(inputs))

    for parameter in model.parameters():
        parameter.register_hook(note)
        parameter.register_post_accumulate_grad_hook(lambda own: note(own.grad))
    model.first.register_forward_hook(on_result)
    model.last.register_full_backward_hook(note)
    model.last.register_full_backward_pre_hook(note)


@pytest.mark.parametrize("is_coupled", [False, True])
def test_a_hook_that_observes_is_called_once_with_the_steps_own_gradient(is_coupled):
    model = around(lambda _, x: x, is_coupled)
    plain, calls, wanted = copy.deepcopy(model), [], []
    observe(model, calls), observe(plain, wanted)
    monitor = AccordanceMonitor(model)
    with monitor(Y):
        RUN(model)[1].backward()
    RUN(plain)[1].backward()
    torch.testing.assert_close(calls, wanted)
    assert ("masked" in monitor.explain()) == is_coupled


def hooked(change, way="tensor"):
    def operation(model, x):
        if way == "parameter" and not model.first.weight._backward_hooks:
            model.first.weight.register_hook(change)
        elif way == "node":
            x.grad_fn.register_prehook(lambda grads: (change(grads[0]),))
        elif way == "tensor":
            x.register_hook(change)
        return x

    return operation


CHANGES = {
    "reversal": torch.neg,
    "a mix of rows": lambda grad: grad - grad.mean(0),
    "in place": lambda grad: grad.data.mul_(grad.new_tensor(0.5)),
    "into a new tensor": lambda grad: torch.zeros_like(grad).add_(grad.flip(0)),
    "a mask": torch.triu,
}


@pytest.mark.parametrize("way", ["tensor", "node", "parameter"])
@pytest.mark.parametrize("name", CHANGES)
def test_what_a_hook_does_to_a_gradient_is_done_to_each_part(name, way):
    calls = []
    model = around(hooked(lambda grad: (calls.append(1), CHANGES[name](grad))[1], way))
    assert "changes a gradient" in check(model, RUN, Y, slow=[""]).explain()
    assert len(calls) == 1 + 3 + 2  # the plain loop, the reference's classes, and two monitors


def test_a_hook_on_features_that_the_loss_uses_beside_the_logits():
    def forward(self, x, is_reference):
        features = self.first(x)
        features.register_hook(torch.neg)
        hidden = features.tanh()
        hidden.register_hook(lambda grad: 2 * grad)
        return self.last(hidden), features.clone() if is_reference else features

    def run(model, is_reference=False):
        logits, features = model(X, is_reference)
        return [logits, features], F.cross_entropy(logits, Y) + features.square().mean()

    model = Net(forward, first=nn.Linear(6, 5), last=nn.Linear(5, 3))
    check(model, run, Y, slow=[""], reference_run=functools.partial(run, is_reference=True))


@pytest.mark.parametrize(
    "change", [lambda g: g.clamp(-0.01, 0.01), lambda g: g / g.norm(), lambda g: g + 0.1]
)
def test_a_hook_that_is_not_linear_fails_the_check(change):
    model = around(hooked(change, "parameter"))
    error = late_refusal(model, r"parts of 'first.weight' do not add up.*hook .*<lambda>")
    check(model, RUN, Y, **advised(error, "parameters"))


@pytest.mark.parametrize("factor", [0, 2, 1.01])
@pytest.mark.parametrize("is_cleared", [True, False])
def test_the_check_finds_a_use_that_is_missed_or_counted_twice(monkeypatch, factor, is_cleared):
    right = layers.Embedding.split_weight
    monkeypatch.setattr(
        layers.Embedding,
        "split_weight",
        lambda own, delta, *rest: right(own, factor * delta, *rest),
    )
    model = Net(lambda m, y: m.last(m.words(y)), words=nn.Embedding(3, 4), last=nn.Linear(4, 3))
    run = classify(Y, labels=Y)
    if not is_cleared:
        run(model)[1].backward()
    with pytest.raises(ValueError, match=r"parts of 'words\.weight' do not add up"):  # noqa: SIM117
        with AccordanceMonitor(model.float())(Y):
            (run(model)[1] + model.words.weight.square().sum()).backward()


def counted_in_a_checkpoint(change):
    def layer(model, x):
        change(model, x.detach().mean())
        return x.sin()

    model = around(lambda m, x: checkpoint(layer, m, x, use_reentrant=False), is_coupled=True)
    model.register_buffer("total", torch.zeros(()).double())
    model.count, model.table = 0, torch.zeros(()).double()
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda model, mean: setattr(model, "total", model.total + mean),
        lambda model, mean: setattr(model, "count", model.count + 1),
        lambda model, mean: model.table.add_(mean),
    ],
)
def test_a_checkpoint_leaves_the_models_state_as_the_plain_loop_does(change):
    model = counted_in_a_checkpoint(change)
    plain = copy.deepcopy(model)
    model.register_buffer("graph", torch.eye(3).to_sparse_csr())
    with AccordanceMonitor(model)(Y):
        RUN(model)[1].backward()
    RUN(plain)[1].backward()
    assert (model.total, model.count, model.table) == (plain.total, plain.count, plain.table)


def test_selective_checkpointing_is_refused_only_beside_masked_passes():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])

    def operation(_, x):
        return checkpoint(lambda x: x.sin().exp(), x, use_reentrant=False, context_fn=contexts)

    with AccordanceMonitor(model := around(operation))(Y):
        RUN(model)[1].backward()
    model = around(operation, is_coupled=True)
    error = late_refusal(model, "Selective checkpointing allows only one")
    check(model, RUN, Y, **advised(error, "parameters"))


@pytest.mark.parametrize("is_coupled", [False, True])
def test_an_optimizer_that_steps_in_a_hook(is_coupled):
    def step(parameter):
        torch.optim.SGD([parameter], 0.1).step()
        parameter.grad = None

    model = around(lambda _, x: x, is_coupled)
    plain = copy.deepcopy(model)
    for parameter in (*model.parameters(), *plain.parameters()):
        parameter.register_post_accumulate_grad_hook(step)
    RUN(plain)[1].backward()
    expecting = pytest.raises(ValueError, match="Step after backward")
    with expecting if is_coupled else contextlib.nullcontext(), AccordanceMonitor(model)(Y):
        RUN(model)[1].backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Using a non-full backward hook")
@pytest.mark.parametrize("is_coupled", [False, True])
def test_opacus_gets_its_gradients_by_row(is_coupled):
    opacus = pytest.importorskip("opacus")
    model = around(lambda _, x: x - x.mean(0) if is_coupled else x)
    plain = opacus.GradSampleModule(copy.deepcopy(model))
    wanted = check(model, RUN, Y, slow=None)
    monitor = AccordanceMonitor(model := opacus.GradSampleModule(model), class_pairs=True)
    with monitor(Y):
        RUN(model)[1].backward()
    RUN(plain)[1].backward()
    torch.testing.assert_close(*([p.grad_sample for p in m.parameters()] for m in (model, plain)))
    monitor.metrics()
    assert monitor.class_pairs[0] == pytest.approx(wanted.class_pairs[0])


@pytest.mark.parametrize("is_coupled", [False, True])
@pytest.mark.parametrize("retains", [False, True])
def test_the_graph_is_freed_as_the_loop_asks(is_coupled, retains):
    storages = []

    def operation(_, x):
        x.register_hook(lambda grad: None)
        storages.append(weakref.ref((saved := x * 2).untyped_storage()))
        return saved.sin()

    model = around(operation, is_coupled)
    with AccordanceMonitor(model)(Y):
        loss = RUN(model)[1]
        loss.backward(retain_graph=retains)
    assert (storages[0]() is not None) == retains
    with contextlib.nullcontext() if retains else pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_gradient_caching_is_refused_for_what_it_is():
    model = around(lambda _, x: x)
    with pytest.raises(ValueError, match="without its cache"), AccordanceMonitor(model)(Y):  # noqa: PT012
        with torch.no_grad():
            cached = model(X)
        loss = F.cross_entropy(cached.requires_grad_(), Y)
        (cache,) = torch.autograd.grad(loss, cached)
        loss = loss.detach().requires_grad_()

        @loss.register_hook
        @torch.enable_grad()
        def replay(_):
            (model(X) * cache).sum().backward()

        loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_reentrant_checkpointing_is_refused_unless_it_holds_nothing_watched():
    def layer(model, x, is_reentrant=True):
        return checkpoint(model.inner, x, use_reentrant=is_reentrant)

    model = around(layer, inner=nn.Linear(5, 5))
    assert "class_gradients" not in str(refusal(model, RUN, Y, "use_reentrant=False"))
    refusal(model, RUN, Y, "use_reentrant=False", parameters="inner")
    check(around(functools.partial(layer, is_reentrant=False), inner=nn.Linear(5, 5)), RUN, Y)
    monitor = AccordanceMonitor(model, parameters="last")
    with monitor(Y):
        RUN(model)[1].backward()
    assert monitor.metrics()["measured_steps"] == 1


@pytest.mark.parametrize(
    "operation",
    [
        lambda m, x: torch.vmap(m.inner)(x),
        lambda m, x: torch.vmap(lambda row: row * m.inner(X[0, :5]))(x),
        lambda m, x: sum(torch.func.jvp(m.inner, (x,), (x.cos(),))),
    ],
)
def test_vmap_and_forward_mode(operation):
    check(around(operation, inner=nn.Linear(5, 5)), RUN, Y, slow=None)


def test_dual_tensors():
    def operation(model, x):
        with torch.autograd.forward_ad.dual_level():
            dual = model.inner(torch.autograd.forward_ad.make_dual(x, x.cos()))
            return sum(torch.autograd.forward_ad.unpack_dual(dual))

    check(around(operation, inner=nn.Linear(5, 5)), RUN, Y, slow=None)
