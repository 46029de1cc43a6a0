"""differentiable=True, against finite differences and against autograd on the definition."""

import pytest
import torch

from floodingx_ext import accordance, combine, cosine_matrix, gram
from floodingx_ext._accordance import sums
from tests import reference
from tests.reference import alternating, assert_near, random_grads

LABELS, BATCHES = [0, 1, 0, 1], [0, 0, 1, 1]
FUNCTIONS = {
    "gram": gram,
    "cosines": cosine_matrix,
    "each gram": lambda grads, **options: gram(grads, per_parameter=True, **options),
    "each cosines": lambda grads, **options: cosine_matrix(grads, per_parameter=True, **options),
    "accordance": lambda grads, **options: accordance(grads, [0, 1, 1, 2], **options),
    "batched": lambda grads, **options: accordance(grads, LABELS, batches=BATCHES, **options),
}


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def listed(a, b):
    return [[a[0], None, b[0]], [a[1].T.contiguous().T, None, None], [a[2], None, b[2]],
            [None, None, b[3]]]  # fmt: skip


def stacked(a, b):
    return {"a": a, "unused": None, "b": b}


@pytest.mark.parametrize("form", [listed, stacked])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_match_finite_differences(name, form):
    def function(a, b):
        return FUNCTIONS[name](form(a, b), differentiable=True)

    inputs = leaves((4, 2, 2), (4, 3))
    with torch.no_grad():
        assert_near(function(*inputs), FUNCTIONS[name](form(*inputs)), 1e-12)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("form", [listed, stacked])
def test_a_weighted_sum_has_derivatives_by_gradients_and_weights(form):
    def function(a, b, weights):
        total = combine(form(a, b), weights, differentiable=True)
        return tuple(total[key] for key in ((0, 2) if form is listed else "ab"))

    inputs = leaves((4, 2, 2), (4, 3), (4,))
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def by_definition(flat):
    flat = flat.detach().cpu().double().requires_grad_()
    return torch.autograd.grad(reference.cosines(flat)[0::2, 1::2].mean(), flat)[0]


@pytest.mark.parametrize(("count", "length"), [(2, 40_000), (5, 1100), (20, 70)])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_the_derivative_of_accordance_on_every_path(backend, count, length, is_stacked):
    flat = torch.randn(length) + torch.randn(count, length)
    flat[0] *= 1e-30
    flat[1] *= 1e30
    flat.requires_grad_()
    grads = flat if is_stacked else [row.split(length // 3) for row in flat]
    value = accordance(grads, alternating(count), differentiable=True)
    assert (value.dtype, value.device) == (torch.float32, flat.device)
    value.backward()
    lengths = flat.detach().cpu().double().norm(dim=1, keepdim=True)
    assert_near(flat.grad.cpu() * lengths, by_definition(flat) * lengths, 2e-7)


def test_each_derivative_has_the_dtype_of_its_tensor(backend):
    rows = [torch.randn(50).to(d).requires_grad_() for d in (torch.bfloat16, torch.float32)]
    accordance(rows, [0, 1], differentiable=True).backward()
    expected = by_definition(torch.stack(rows))
    assert rows[0].grad.dtype == torch.bfloat16
    assert_near(rows[0].grad, expected[0], 5e-4)
    assert_near(rows[1].grad, expected[1])


def test_a_zero_gradient_has_derivative_zero_and_nan_spreads():
    flat = torch.tensor([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0]], requires_grad=True)
    accordance(flat, [0, 1, 0], differentiable=True).backward()
    assert_near(flat.grad, torch.tensor([[0, 0], [0, 2], [1, -1]]) / 32**0.5)
    flat = torch.tensor([[torch.inf, 0.0], [1.0, 0.0]], requires_grad=True)
    value = accordance(flat, [0, 1], differentiable=True)
    value.backward()
    assert value.isnan()
    assert flat.grad.isnan().all()  # so that a GradScaler skips the step


def test_only_the_inputs_are_saved_and_changing_one_is_noticed():
    grads = [[t.requires_grad_() * 1 for t in row] for row in random_grads(3, [(50,), (7, 9)])]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        accordance(grads, [0, 1, 1], differentiable=True)
    large = [tensor.data_ptr() for tensor in saved if tensor.numel() > 9]
    assert sorted(large) == sorted(tensor.data_ptr() for row in grads for tensor in row)

    value = gram(grads, differentiable=True).sum()
    grads[1][0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_accordance_inside_torch_func_grad():
    flat = torch.randn(4, 9)
    found = torch.func.grad(lambda x: accordance(x, LABELS, differentiable=True))(flat)
    assert_near(found, by_definition(flat))


@pytest.mark.parametrize("path", ["native", "mended"])
@pytest.mark.parametrize(
    "function", [gram, cosine_matrix, FUNCTIONS["batched"], lambda x: combine(x, [1] * 4)[0]]
)
def test_dropping_history_is_refused(function, path):
    leaf = torch.randn(4, 6, requires_grad=True)
    rows = [[row if path == "native" else row[::2]] for row in (*leaf.detach()[:3], leaf[3])]
    with pytest.raises(ValueError, match=r"differentiable=True.*torch.no_grad"):
        function(rows)
    expected = function([[row.detach().clone().requires_grad_()] for (row,) in rows])
    with torch.no_grad():
        torch.testing.assert_close(function(rows), expected)


def test_bad_input_is_named_when_differentiable_too():
    with pytest.raises(ValueError, match=r"grads\[1\]\['w'\] has shape \(3,\)"):
        gram([{"w": torch.ones(2)}, {"w": torch.ones(3)}], differentiable=True)
    with pytest.raises(ValueError, match="unless it is differentiable"):
        accordance(torch.ones(8194, 1), alternating(8194), differentiable=True)
    with pytest.raises(ValueError, match="excludes differentiable=True"):
        combine(torch.ones(1, 1), [1], add_to=torch.nn.Linear(1, 1), differentiable=True)


@pytest.mark.parametrize(
    "function",
    [*FUNCTIONS.values(), lambda grads, **options: combine(grads, [1] * 4, **options)[0]],
)
def test_differentiating_gradients_without_history_is_refused(function):
    weight = torch.randn(3, requires_grad=True)
    grads = [torch.autograd.grad((weight - n).square().sum(), weight) for n in range(4)]
    with pytest.raises(ValueError, match="create_graph=True"):
        function(grads, differentiable=True)
    with torch.no_grad():
        assert_near(function(grads, differentiable=True), function(grads))
    grads[0] = torch.autograd.grad(weight.square().sum(), weight, create_graph=True)
    assert function(grads, differentiable=True).requires_grad  # the others are fixed references


def test_a_weighted_sum_of_one_gradient_twice_has_a_derivative_by_its_weights():
    gradient, weights = torch.tensor([1.0, 2.0]), torch.ones(2, requires_grad=True)
    combine([gradient, gradient], weights, differentiable=True).backward(gradient)
    assert weights.grad.tolist() == [5, 5]


@pytest.mark.parametrize("name", ["accordance", "each gram", "combine"])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_only_the_needed_derivatives_are_made(backend, monkeypatch, name, is_stacked):
    def derivative(needed):
        tensors = [t.clone().requires_grad_(i in needed) for i, t in enumerate(given)]
        grads = (
            dict(enumerate(tensors))
            if is_stacked
            else list(zip(tensors[::2], tensors[1::2], strict=True))
        )
        if name == "combine":
            total = combine(grads, [1, 2, 3, 4], differentiable=True)
            value = (total[0] * total[1]).sum()
        else:
            value = FUNCTIONS[name](grads, differentiable=True).square().sum()
        made.clear()
        value.backward()
        return tensors[1].grad

    def counted(*arguments):
        made.extend(results := weighted_sums(*arguments))
        return results

    given, made, weighted_sums = (
        torch.randn((2, 4, 5) if is_stacked else (8, 5)),
        [],
        sums.weighted_sums,
    )
    monkeypatch.setattr(sums, "weighted_sums", counted)
    alone = derivative([1])
    assert len(made) == 1
    assert_near(alone, derivative(range(8)))


def test_second_derivatives_where_some_gradients_are_constants():
    fixed = torch.randn(3, 4, dtype=torch.float64)

    def function(a, b):
        grads = [[a, fixed[0]], [fixed[1], None], [fixed[2], b], [None, fixed[1].flip(0)]]
        return accordance(grads, LABELS, differentiable=True)

    assert torch.autograd.gradgradcheck(function, leaves((4,), (4,)))


@pytest.mark.parametrize("scales", [(1e110, 1e110), (1e-110, 1e-110), (1e150, 1e-150), (1e150, 1)])
@pytest.mark.parametrize("of_matrix", [False, True])
def test_the_derivative_of_a_cosine_is_right_wherever_the_squares_fit(backend, scales, of_matrix):
    unit = torch.randn(2, 7, dtype=torch.float64)
    factors = unit.new_tensor(scales)[:, None]
    flat = (unit * factors).requires_grad_()
    if of_matrix:
        cosine_matrix(flat, differentiable=True)[0, 1].backward()
    else:
        accordance(flat, [0, 1], differentiable=True).backward()
    assert_near(flat.grad * factors, by_definition(unit), 1e-12)
