"""Weighted sums, against the same sums in float64."""

import pytest
import torch
from torch import nn

from floodingx_ext import accordance, combine
from tests.conftest import skip_on_standin
from tests.reference import DTYPES, assert_near, flatten, random_grads

SHAPES = [(3, 5), (), (0, 2), (1, 1), (2600,)]


def assert_sum(entries, grads, weights):
    weights, flat = torch.as_tensor(weights, dtype=torch.float64, device="cpu"), flatten(grads)
    precision = max(torch.finfo(e.dtype).eps for e in entries if e is not None)
    error = (flatten([entries])[0] - weights @ flat).abs()
    assert (error <= 2 * precision * (weights.abs() @ flat.abs()) + 1e-4 * precision).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 2, 5, 9, 19])
def test_the_weighted_sum_of_lists(backend, count, dtype):
    grads, weights = random_grads(count, SHAPES, dtype), torch.randn(count).tolist()
    result = combine(grads, weights)
    assert [(e.shape, e.dtype, e.device) for e in result] == [
        (e.shape, e.dtype, e.device) for e in grads[0]
    ]
    assert_sum(result, grads, weights)


def test_a_weighted_sum_keeps_the_form_of_its_input(backend):
    grads, weights = random_grads(3, [(4, 2), (7,)]), torch.tensor([0.5, -2.0, 3.0])
    dicts = [{"a": a, "b": b} for a, b in grads]
    dicts[1] = dict(reversed(dicts[1].items()))
    stacked = {name: torch.stack([gradient[name] for gradient in dicts]) for name in "ab"}
    for form in (dicts, stacked):
        result = combine(form, weights)
        assert list(result) == ["a", "b"]
        assert result["a"].shape == (4, 2)
        assert_sum(list(result.values()), grads, weights)
    for form in (stacked["a"], list(stacked["a"])):
        assert_sum([combine(form, weights)], [[a] for a, _ in grads], weights)
    assert combine({"a": stacked["a"], "b": None}, weights)["b"] is None


def test_a_weighted_sum_of_any_layout_and_mix_of_dtypes(backend):
    grads, weights = random_grads(3, [(4, 6), (5, 3), (9,), (2,), (3,), (600,)]), [1.5, -1, 0.25]
    grads[1][0] = grads[1][0].T.contiguous().T
    grads[0][1] = torch.randn(()).expand(5, 3)
    grads[2][2] = grads[2][2].double()
    grads[0][3] = None
    grads[1][5] = torch.randn(601)[1:]
    for gradient in grads:
        gradient[4] = None
    result = combine(grads, weights)
    assert (result[2].dtype, result[3].dtype, result[4]) == (torch.float64, torch.float32, None)
    assert_sum(result, grads, weights)

    column_major = torch.randn(3, 6, 4).mT
    for stacked in (column_major, torch.randn(3, 4, 12)[..., ::2], torch.randn(4).expand(3, 4)):
        assert_sum([combine(stacked, weights)], [[row] for row in stacked], weights)
    assert combine(list(column_major), weights).stride() == (1, 4)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_gradients_stay_sparse_unless_one_is_dense(backend):
    skip_on_standin(torch.empty(0), "sparse arithmetic")

    def rows(*indices):
        values = torch.randn(len(indices), 3)
        return torch.sparse_coo_tensor([indices], values, (6, 3), check_invariants=True)

    grads = [[rows(1, 1, 4), rows(0), torch.randn(2)], [rows(4, 5), torch.randn(6, 3), None]]
    result = combine(grads, [2, -3])
    assert [entry.is_sparse for entry in result] == [True, False, False]
    assert result[0].coalesce().indices().tolist() == [[1, 4, 5]]
    assert_sum(result, grads, [2, -3])
    dense = torch.randn(2, 6, 3).relu()
    unlike = [dense[0].to_sparse(1), dense[1].to_sparse()]
    for form in (dense.to_sparse(), dense.to_sparse(2), unlike, [r.to_sparse_csr() for r in dense]):
        result = combine(form, [2, -3])
        assert result.is_sparse
        assert_sum([result], [[row] for row in dense], [2, -3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_sums_round_as_torch_does(backend, dtype):
    values = torch.arange(-(2**15), 2**15, 3, device="cpu").short().view(dtype)
    for weight in (1.5, 2**-7, 3):  # ties, subnormals and overflow
        result = combine([values.to(torch.get_default_device())], [weight]).cpu()
        expected = (values.double() * weight).to(dtype)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_weights_beyond_float32_and_zero_times_infinity(backend):
    flat = torch.tensor([[3e-30, -1e-30], [2e30, 1e30]])
    assert_near(combine(flat, [1e45, 0]) / 1e15, [3, -1])
    assert_near(combine(flat, [0, 1e-50]) / 1e-20, [2, 1])
    flat = torch.tensor([[1.0, 2.0], [torch.inf, 1.0]])
    assert_near(combine(flat, [1, 0]), [torch.nan, 2])
    result = combine([[flat[0], flat[0]], [None, flat[0]]], [1, torch.nan])
    assert_near(torch.stack(result), [[1, 2], [torch.nan] * 2])


def test_weights_in_any_form(backend):
    flat, weights = torch.tensor([[1.0, 2.0], [4.0, 0.0]]), torch.tensor([2, -1])
    strided = torch.tensor([2.0, 9.0, -1.0], dtype=torch.float64)[::2]
    for form in (weights, weights.cpu().numpy(), list(weights), (2, weights[1]), strided):
        assert combine(flat, form).tolist() == [-2, 4]


def make_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    return model


@pytest.mark.parametrize("is_column_major", [False, True])
@pytest.mark.parametrize("form", ["module", "named", "iterator", "list", "dict"])
def test_add_to_does_what_backward_does(backend, form, is_column_major):
    model, weights, x = make_model(), [0.5, -2.0], torch.randn(2, 3)
    if is_column_major:
        model[3].weight = nn.Parameter(torch.randn(4, 2).T)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    parameters = list(trainable.values())
    grads = [torch.autograd.grad(model(r).square().sum(), parameters, allow_unused=True) for r in x]
    grads = [[None if g is None else g.contiguous() for g in gradient] for gradient in grads]
    if form in ("named", "dict"):
        grads = [dict(zip(trainable, gradient, strict=True)) for gradient in grads]
    (model(x).square().sum(1) @ torch.tensor(weights)).backward()
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()

    def step():
        forms = {"iterator": model.parameters(), "list": parameters, "dict": trainable}
        assert combine(grads, weights, add_to=forms.get(form, model)) is None

    step()
    held = model[0].weight.grad
    version = held._version
    step()
    assert model[0].weight.grad is held
    assert held._version > version
    model[3].bias.grad = None
    step()
    for parameter, once in zip(model.parameters(), expected, strict=True):
        if once is None:
            assert parameter.grad is None
        else:
            assert parameter.grad.stride() == parameter.stride()
            assert_near(parameter.grad, once * (1 if parameter is model[3].bias else 3), 1e-5)


def test_add_to_a_grad_that_is_an_input_or_is_named_twice_or_has_another_dtype(backend):
    parameter, flat = nn.Parameter(torch.zeros(700)), torch.randn(11, 700)
    parameter.grad = flat[10].clone()
    combine([*flat[:10], parameter.grad], [1] * 11, add_to=parameter)
    assert_near(parameter.grad, flat.double().sum(0) + flat[10], 1e-5)
    parameter.grad = None
    combine([[flat[0], flat[1]]], [2], add_to=[parameter, parameter])
    assert_near(parameter.grad, 2 * flat[:2].double().sum(0))
    parameter.grad = None
    combine(flat[:2].bfloat16(), [1, 0], add_to=parameter)
    assert torch.equal(parameter.grad, flat[0].bfloat16().float())


def swapped(a, b, memory):
    return [[b.grad, a.grad]], [2.0]


def shifted(a, b, memory):
    return [[memory[1:40_001], None]], [2.0]


def with_an_odd_layout(a, b, memory):
    return [[memory[40_000:80_000].clone(), memory[:80_000:2]]], [2.0]


def stacked_over_both(a, b, memory):
    return {0: None, 1: memory[:80_000].view(2, -1)}, [2.0, 3.0]


def weights_in_a_grad(a, b, memory):
    return [[memory[80_000:].clone()] * 2], a.grad[:1]


@pytest.mark.parametrize(
    "case", [swapped, shifted, with_an_odd_layout, stacked_over_both, weights_in_a_grad]
)
def test_add_to_reads_all_terms_before_it_writes(backend, case):
    memory = torch.randn(120_000, dtype=torch.float64)
    parameters = [nn.Parameter(memory.new_zeros(40_000)) for _ in range(2)]
    parameters[0].grad, parameters[1].grad = memory[:80_000].split(40_000)
    grads, weights = case(*parameters, memory)
    columns = grads.values() if isinstance(grads, dict) else zip(*grads, strict=True)
    expected = [parameter.grad.clone() for parameter in parameters]
    for total, column in zip(expected, columns, strict=True):
        for weight, term in zip(weights, [None] * 2 if column is None else column, strict=True):
            total += 0 if term is None else weight * term
    combine(grads, weights, add_to=parameters)
    assert_near(memory[:80_000], torch.cat(expected), 1e-12)


def test_add_to_grads_that_overlap_each_other(backend):
    memory, ones = torch.zeros(60_000), torch.ones(40_000)
    parameters = [nn.Parameter(torch.zeros(40_000)) for _ in range(2)]
    parameters[0].grad, parameters[1].grad = memory[:40_000], memory[20_000:]
    combine([[ones, ones]], [1], add_to=parameters)
    assert memory.view(3, -1).mean(1).tolist() == [1, 2, 1]


@pytest.mark.parametrize("compiled", ["model", "part", "keys", "named parameters"])
def test_add_to_knows_the_names_of_a_compiled_model(compiled):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    wrapped = torch.compile(model, backend="eager")
    keyed = wrapped if compiled == "keys" else model
    gradient = {name: torch.randn_like(p) for name, p in reversed([*keyed.named_parameters()])}
    if compiled == "part":
        model[1] = torch.compile(model[1], backend="eager")
    forms = {"model": wrapped, "named parameters": wrapped.named_parameters()}
    combine([gradient], [2], add_to=forms.get(compiled, model))
    for parameter, term in zip(model.parameters(), reversed(gradient.values()), strict=True):
        assert torch.equal(parameter.grad, 2 * term)


@pytest.mark.parametrize(
    "form", [lambda t: t, lambda t: t.numpy(), list, lambda t: [t[0], 1], lambda t: t.tolist()]
)
def test_values_on_the_host_are_refused_in_a_cuda_graph_unless_constant(monkeypatch, form):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    flat, values = torch.eye(2), form(torch.tensor([0, 1]))
    if type(values[0]) is int:
        assert combine(flat, values).tolist() == [0, 1]
        assert accordance(flat, values) == 0
        return
    with pytest.raises(ValueError, match=r"weights lies on the host.*tensor on the GPU"):
        combine(flat, values)
    with pytest.raises(ValueError, match=r"labels is read on the host.*list of constant"):
        accordance(flat, values)


def test_tensors_of_changing_kinds_are_each_read_as_their_own():
    values = torch.tensor([1.0, 2.0])
    kinds = [values, values.half(), values, values.double(), values.bfloat16(), values.half()]
    for total in combine([kinds, [kind.clone() for kind in kinds]], [1, 2]):
        assert total.tolist() == [3, 6]
    with pytest.raises(TypeError, match="int32"):
        combine([[values, values.int()]], [1])


def test_add_to_with_sparse_gradients():
    table = nn.Embedding(5, 2, sparse=True)
    grads = [torch.autograd.grad(table(torch.tensor([r])).sum(), table.weight) for r in (1, 3)]
    for _ in range(2):
        combine(grads, [1, 2], add_to=table)
        assert table.weight.grad.is_sparse
    combine([[torch.ones(5, 2)]], [1], add_to=table)
    combine(grads, [1, 2], add_to=table)
    assert table.weight.grad[:, 0].tolist() == [1, 4, 1, 7, 1]


def test_the_bits_of_a_sum_do_not_depend_on_the_threads():
    flat, results = torch.randn(9, 70_001), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(combine(flat, flat[:, 0]))
    assert torch.equal(*results)


ONES = torch.ones(2, 3)
PARAMETER = nn.Parameter(torch.ones(3))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("kind", ["freed", "shrunk", "view", "transposed", "sparse"])
def test_add_to_refuses_a_grad_whose_storage_has_shrunk(backend, kind, is_sparse):
    sound, faulty = parameters = [nn.Parameter(torch.zeros(4, 3)) for _ in range(2)]
    faulty.grad = {
        "view": torch.ones(5, 3)[1:],
        "transposed": torch.ones(3, 4).T,
        "sparse": torch.ones(4, 3).to_sparse(),
    }.get(kind, torch.ones(4, 3))
    skip_on_standin(faulty, "resizing of a bare storage")
    storage = (faulty.grad.values() if kind == "sparse" else faulty.grad).untyped_storage()
    storage.resize_(0 if kind == "freed" else storage.nbytes() - 4)
    term = torch.ones(4, 3).to_sparse(1) if is_sparse else torch.ones(4, 3)
    with pytest.raises(ValueError, match=r"add_to's .grad for grads\[0\]\[1\] needs"):
        combine([[torch.ones(4, 3), term]], [2], add_to=parameters)
    assert sound.grad is None


@pytest.mark.parametrize("sparse_dim", [1, 2])
@pytest.mark.parametrize(
    "view",
    [
        lambda flat: flat[12:24].view(4, 3),
        lambda flat: flat[5:17].view(3, 4).T,
        lambda flat: flat[7:31:2].view(4, 3),
    ],
)
def test_a_sparse_sum_is_added_to_a_grad_that_is_a_view_at_an_offset(backend, view, sparse_dim):
    bucket, parameter = torch.arange(60.0), nn.Parameter(torch.zeros(4, 3))
    parameter.grad, expected = view(bucket), bucket.clone()
    first, second = torch.randn(2, 4, 3).relu()
    first[1] = second[1] = 0
    view(expected).add_(2 * first - second)
    combine([first.to_sparse(sparse_dim), second.to_sparse(sparse_dim)], [2, -1], add_to=parameter)
    assert_near(bucket, expected, 1e-5)


@pytest.mark.parametrize(
    ("grads", "weights", "add_to", "message"),
    [
        (ONES, [1], None, r"weights has shape \(1,\), but grads holds 2"),
        (ONES, ONES, None, r"weights has shape \(2, 3\)"),
        (ONES, 1.0, None, "weights must be a sequence or tensor"),
        (ONES, [1, "2"], None, r"weights\[1\] is of type str"),
        (ONES, [1, ONES], None, r"weights\[1\] is a tensor, but not of one"),
        (ONES, torch.ones(2) * 1j, None, "weights must hold real numbers"),
        (ONES.long(), [1, 1], None, "grads has dtype torch.int64"),
        ([[ONES], [3]], [1, 1], None, r"grads\[1\]\[0\] is of type int"),
        ([[ONES], [ONES.T]], [1, 1], None, r"grads\[1\]\[0\] has shape \(3, 2\)"),
        ([[ONES], [None]], [1, 1], None, r"grads\[1\] holds no tensor"),
        ({"a": ONES, "b": torch.ones(())}, [1, 1], None, r"grads\['b'\] has shape \(\)"),
        (ONES, [1, 1], 3, "add_to must be a module"),
        (ONES, [1, 1], [None], r"add_to\[0\] is None"),
        (ONES, [1, 1], iter([]), "add_to has 0 parameters.*only once"),
        ({"a": ONES}, [1, 1], {"b": PARAMETER}, "grads has the parameter 'a', but add_to"),
        (ONES.T, [1, 1, 1], PARAMETER, r"add_to's parameter for grads has shape \(3,\), not"),
        (ONES, [1, 1], PARAMETER * 2, "is no leaf"),
        (ONES, [1, 1], torch.ones(3), "add_to holds no tensor that requires a gradient"),
        ([[ONES[0]], [ONES]], [1, 1], PARAMETER, r"grads\[1\]\[0\] has shape \(2, 3\)"),
    ],
)
def test_bad_input_to_combine_is_named(grads, weights, add_to, message):
    with pytest.raises((TypeError, ValueError), match=message):
        combine(grads, weights, add_to=add_to)
    assert PARAMETER.grad is None
