"""The operators under torch.compile."""

import copy
import os
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from floodingx_ext import accordance, combine, cosine_matrix, gram
from tests import reference
from tests.reference import assert_near, flatten, random_grads

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]

# The default traces forward and backward as "inductor" does, but spares its minutes of C++.
COMPILER = os.environ.get("FLOODINGX_TEST_COMPILER", "aot_eager")


def whole(function):
    torch.compiler.reset()
    return torch.compile(function, backend=COMPILER, fullgraph=True)


@pytest.mark.parametrize("form", ["lists", "dicts", "stacked"])
def test_every_function_traces_whole(form):
    labels, batches, weights = ["a", "b", "a", "b"], [0, 0, 1, 1], [1.0, -2.0, 0.5, 3.0]

    @whole
    def measure(grads):
        dots = gram(grads)
        return (
            dots,
            cosine_matrix(grads, per_parameter=True),
            accordance(grads, labels, batches=batches),
            combine(grads, weights),
            combine(grads, dots[0] / dots[0, 0]),
        )

    for length in (5, 6) if form == "stacked" else (5,):  # a second size is traced as a symbol
        lists = random_grads(4, [(length, 2), (3,)])
        flat = flatten(lists)
        grads = {
            "lists": [[*gradient, None] for gradient in lists],
            "dicts": [dict(enumerate(gradient)) for gradient in lists],
            "stacked": dict(enumerate(map(torch.stack, zip(*lists, strict=True)))),
        }[form]
        dots, cosines, value, total, by_tensor = measure(grads)
        assert_near(dots, flat @ flat.T, 1e-5)
        assert_near(cosines[1], reference.cosines(flat[:, -3:]))
        assert_near(value, reference.accordance(flat, labels, batches))
        assert_near(flatten([[total[0], total[1]]])[0], flat.new_tensor(weights) @ flat, 1e-5)
        assert_near(by_tensor[1], flat @ flat[0] / (flat[0] @ flat[0]) @ flat[:, -3:], 1e-5)


def test_add_to_traces_whole():
    model, grads = nn.Linear(3, 2), random_grads(2, [(2, 3), (2,)])
    step = whole(lambda grads: combine(grads, [1, -1], add_to=model))
    for calls in (1, 2):
        step(grads)
        assert_near(model.weight.grad, calls * (grads[0][0] - grads[1][0]))


@pytest.mark.parametrize("by_module", [False, True])
def test_add_to_keeps_each_parameters_grad_dtype(by_module):
    grad_dtypes = [torch.float32, torch.bfloat16, None, torch.float64]
    model = nn.ParameterList(torch.zeros(3, dtype=torch.bfloat16) for _ in grad_dtypes)
    for parameter, dtype in zip(model, grad_dtypes, strict=True):
        parameter.grad_dtype = dtype
    add_to = model if by_module else list(model)

    def step(grads):
        combine(grads, [1, 2], add_to=add_to)

    # torch traces no parameter that already holds a .grad of another dtype.
    for calls, compiled in enumerate([whole(step), torch.compile(step, backend=COMPILER)], 1):
        compiled([[torch.full((3,), value) for _ in model] for value in (1.0, 2**-12)])
        for parameter, dtype in zip(model, grad_dtypes, strict=True):
            expected = torch.full((3,), calls * (1 + 2**-11), dtype=dtype or torch.float32)
            torch.testing.assert_close(parameter.grad, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "form",
    [
        lambda values: [float(value) for value in values],
        lambda values: (values[0], float(values[1]), *values[2:]),
        lambda values: [[float(value)] for value in values],
    ],
)
def test_labels_and_batches_may_be_floats_that_change(form):
    flat = torch.randn(4, 5)
    measure = whole(lambda labels, batches: accordance(flat, labels, batches=batches))
    for labels, batches in [
        ([0, 1, 0, 1], [0, 0, 1, 1]),
        ([1, 0, 0, 2], [2, 3, 2, 3]),
        ([3, 3, 4, 5], [4, 5, 5, 4]),
        ([7, 6, 7, 7], [6, 6, 6, 8]),
    ]:
        expected = reference.accordance(flat, labels, batches)
        assert_near(measure(form(labels), form(batches)), expected)


def test_a_traced_call_refuses_to_drop_history():
    flat = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="differentiable=True"):
        whole(lambda x: gram(x * 2))(flat)
    warnings.simplefilter("ignore")  # dynamo has several on the way to the eager error
    with pytest.raises(ValueError, match="differentiable=True"):
        torch.compile(lambda x: gram(x * 2), backend=COMPILER)(flat)
    with torch.no_grad():
        assert whole(lambda x: gram(x * 2))(flat).tolist() == [[12, 12], [12, 12]]


@pytest.mark.parametrize("is_stacked", [False, True])
def test_the_operators_pass_opcheck(is_stacked):
    from floodingx_ext._accordance import operators

    def given():
        tensors = [torch.randn(2, 4, 3).mT, torch.randn(2, 5).double()]
        tensors = tensors if is_stacked else [*tensors[0], tensors[1][1].clone()]
        tensors = [tensor.clone() for tensor in tensors]
        return tensors, [0, 2] if is_stacked else [0, 1, 5], 2, 3, is_stacked

    weights = torch.randn(1, 2, dtype=torch.float64)
    torch.library.opcheck(operators.gram, (*given(), is_stacked))
    torch.library.opcheck(operators.combine, (*given(), weights, [0, 2]))
    torch.library.opcheck(operators.cosine_matrix, (*given(), not is_stacked))
    torch.library.opcheck(operators.accordance, (*given(), [0, 1], []))


def test_a_compiled_training_step_with_accordance_as_a_regulariser():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    x, y = torch.randn(2, 5, 4), torch.arange(2)[:, None].expand(2, 5)  # by class

    def loss_of(parameters, x, y):
        return F.cross_entropy(torch.func.functional_call(model, parameters, x), y)

    def objective(parameters):
        pairs = [torch.func.grad_and_value(loss_of)(parameters, x[c], y[c]) for c in (0, 1)]
        grads, losses = zip(*pairs, strict=True)
        return sum(losses) / 2 - 0.5 * accordance(grads, [0, 1], differentiable=True)

    def by_definition(parameters):
        losses = [loss_of(parameters, x[c].double(), y[c]) for c in (0, 1)]
        grads = [torch.autograd.grad(v, [*parameters.values()], create_graph=True) for v in losses]
        return sum(losses) / 2 - 0.5 * reference.cosines(flatten(grads))[0, 1]

    def trained(function, dtype=torch.float32):
        parameters = dict(copy.deepcopy(model).to(dtype).named_parameters())
        optimizer = torch.optim.SGD(parameters.values(), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            function(parameters).backward()
            optimizer.step()
        return flatten([list(parameters.values())]).detach()

    expected = trained(by_definition, torch.float64)
    assert_near(trained(objective), expected, 1e-5)
    assert_near(trained(whole(objective)), expected, 1e-5)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        lambda step: [0.1 * step, 1 / step],
        lambda step: (step + 1, -0.3 * step),
        lambda step: [torch.tensor(0.5 * step), 0.7 * step],
        lambda step: np.array([0.1 * step, 1 / step]),
        lambda step: [np.float64(0.1 * step), 1 / step],
    ],
)
def test_weights_that_change_at_each_step_share_a_graph(form, adds):
    torch.compiler.reset()
    counter, flat = CompileCounterWithBackend(COMPILER), torch.randn(2, 5).double()
    parameter = nn.Parameter(torch.zeros(5).double())

    @torch.compile(backend=counter, fullgraph=True)
    def total(weights):
        return combine(flat, weights, add_to=parameter if adds else None)

    for step in range(1, 12):
        parameter.grad = None
        found, weights = total(form(step)), flat.new_tensor([float(w) for w in form(step)])
        assert_near(parameter.grad if adds else found, weights @ flat, 1e-12)
    assert counter.frame_count <= 3  # the first takes the numbers for constants


def _squared_sum(flat):
    return combine(flat, flat[:, 0], differentiable=True).square().sum()


def _mean_cosine(flat):
    return accordance(list(flat), [0, 1], differentiable=True)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("ours", "definition"),
    [
        (_mean_cosine, lambda x: x[0] @ x[1] / x[0].norm() / x[1].norm()),
        (_squared_sum, lambda x: (x[:, 0] @ x).square().sum()),
        (
            lambda x: gram({"a": x}, per_parameter=True, differentiable=True).square().sum(),
            lambda x: (x @ x.T).square().sum(),
        ),
    ],
)
def test_torch_func_grad_compiles(ours, definition, order):
    def derivative(function):
        first = torch.func.grad(function)
        return first if order == 1 else torch.func.grad(lambda x: first(x).square().sum())

    flat = torch.randn(2, 5).double()
    assert_near(whole(derivative(ours))(flat), derivative(definition)(flat), 1e-9)
