"""Bad input is refused with its place and its cause."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from floodingx_ext import accordance, cosine_matrix, gram
from floodingx_ext._accordance import extension, kernels
from tests.conftest import skip_on_standin
from tests.reference import random_grads

pytestmark = pytest.mark.usefixtures("backend")


def shrunk(size, offset=0):
    tensor = torch.ones(6 + offset)[offset:].view(2, 3)
    skip_on_standin(tensor, "resizing of a bare storage")
    tensor.untyped_storage().resize_(size)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(2, 3, device="cpu")


def sparse_out_of_range():
    return torch.sparse_coo_tensor([[2]], torch.ones(1, 3), (2, 3), check_invariants=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("entry", "error", "cause"),
    [
        (lambda: torch.ones(3, 2), ValueError, r"shape \(3, 2\), but grads\[0\] has \(2, 3\)"),
        (lambda: torch.ones(6).to_sparse(), ValueError, r"shape \(6,\)"),
        (lambda: torch.ones(2, 3).long(), TypeError, "dtype torch.int64"),
        (lambda: torch.ones(2, 3).cfloat(), TypeError, "dtype torch.complex64"),
        (lambda: torch.ones(2, 3).to(torch.float8_e5m2), TypeError, "dtype torch.float8_e5m2"),
        (lambda: np.ones((2, 3)), TypeError, "ndarray"),
        (lambda: (torch.ones(1, 3), bytes(8), 6), TypeError, "tuple"),
        (lambda: (torch.ones(1, 3), "a", "b"), TypeError, "tuple"),
        (lambda: torch.ones(2, 3, device="meta"), TypeError, "meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(3)] * 2), TypeError, "nested"),
        (fake, TypeError, "FakeTensor"),
        (lambda: shrunk(0), ValueError, "freed or resized"),
        (lambda: shrunk(0, offset=100_000), ValueError, "freed or resized"),
        (lambda: shrunk(24, offset=1), ValueError, "freed or resized"),
        (sparse_out_of_range, ValueError, "sparse index outside"),
    ],
)
def test_a_bad_entry_is_named(entry, error, cause):
    good = {"bias": torch.ones(2), "weight": torch.ones(2, 3)}
    with pytest.raises(error, match=rf"grads\[1\]\['weight'\] .*{cause}"):
        accordance([good, {"bias": torch.ones(2), "weight": entry()}], [0, 1])


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (lambda t: None, TypeError, "grads must be .* not NoneType"),
        (lambda t: np.ones((2, 3)), TypeError, "not ndarray"),
        (lambda t: [], ValueError, "grads is empty"),
        (lambda t: {}, ValueError, "holds no tensor"),
        (lambda t: t.sum(), ValueError, "leading dimension"),
        (lambda t: torch.ones(0, 3), ValueError, "leading dimension"),
        (lambda t: torch.nested.nested_tensor([t, t]), TypeError, "grads is a nested"),
        (lambda t: [[], []], ValueError, r"grads\[0\] holds no tensor"),
        (lambda t: [[t], [None]], ValueError, r"grads\[1\] holds no tensor"),
        (lambda t: [t, None], ValueError, r"grads\[1\] holds no tensor"),
        (lambda t: [None, t], TypeError, r"grads\[0\] is None"),
        (lambda t: [[t], t], TypeError, r"grads\[1\] is of type Tensor"),
        (lambda t: [{"a": t}, [t]], TypeError, r"grads\[1\] is a list"),
        (lambda t: [[t], [t, t]], ValueError, r"grads\[1\] has 2 parameters"),
        (lambda t: [{"a": t}, {"b": t}], ValueError, r"grads\[0\] has the parameter 'a'"),
        (lambda t: [{"a": t}, {"a": t, "b": t}], ValueError, r"grads\[1\] has the parameter 'b'"),
        (lambda t: {"a": t, "b": t[:1]}, ValueError, r"grads\['b'\] has shape \(1,\)"),
        (lambda t: {"pos": [t], "neg": [t]}, TypeError, r"list\(grads.values\(\)\)"),
        (lambda t: [t, t[:1]], ValueError, "one flat gradient each"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_bad_structure_is_named(grads, error, message):
    with pytest.raises(error, match=message):
        gram(grads(torch.ones(3)))


@pytest.mark.parametrize(
    ("labels", "batches", "error", "message"),
    [
        ([0.5, 1.0], None, TypeError, r"labels\[0\] is a float"),
        (torch.tensor([0.5, 1.0]), None, TypeError, r"labels\[0\] is a float"),
        (torch.eye(2).long(), None, TypeError, r"labels\[0\] is a list"),
        ([0, None], None, TypeError, r"labels\[1\] is a NoneType"),
        ([1, "1"], None, TypeError, "ints alone or strings alone"),
        ("ab", None, TypeError, "labels must be a list"),
        ({0, 1}, None, TypeError, "labels must be a list"),
        ([0], None, ValueError, "labels has 1 values, but grads holds 2"),
        ([0, 1, 1, 0, 1], None, ValueError, "the batch's labels, one per row"),
        ([3, 3], None, ValueError, "Every value of labels is 3, so there is no pair"),
        ([0, 1], ["x", "x"], ValueError, "different batches"),
        ([0, 1], [0, 1, 2], ValueError, "batches has 3 values"),
        ([0, 1], [0, 0.5], TypeError, r"batches\[1\] is a float"),
    ],
)
def test_bad_labels_are_named(labels, batches, error, message):
    with pytest.raises(error, match=message):
        accordance(random_grads(2, [(3,)]), labels, batches=batches)


def test_a_dict_by_label_shows_the_right_call():
    grads = {"pos": torch.ones(1).expand(10**9), "neg": torch.ones(1).expand(10**9)}
    for call in (lambda: accordance(grads, list(grads)), lambda: gram(grads)):
        with pytest.raises(ValueError, match=r"accordance\(list\(grads.values\(\)\), list\(grads"):
            call()


def test_results_beyond_the_limits_are_refused():
    with pytest.raises(ValueError, match=r"8,193 gradients.*limited to 8,192"):
        cosine_matrix(torch.ones(8193, 1))
    with pytest.raises(ValueError, match=r"\[3, 8192, 8192\] values"):
        gram(dict.fromkeys("abc", torch.ones(8192, 1)), per_parameter=True)


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_tensors_inside_a_transform_are_refused(transform):
    with pytest.raises(TypeError, match=r"grads\[0\] is wrapped by a torch.func transform"):
        transform(lambda x: gram([x, x + 1]).sum())(torch.ones(2, 3))


def test_a_fake_result_is_never_written_to(backend):
    if backend == "torch":
        pytest.skip("plain torch can run on fake tensors")
    flat = torch.ones(2, 3)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(ValueError, match="fake"):
        gram(flat)


small = st.integers(-2, 9)
leaves = st.one_of(
    st.none(),
    small,
    st.binary(max_size=16),
    st.lists(st.integers(0, 3), max_size=3).map(torch.ones),
)
nests = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(small, inner, max_size=3)
    ),
    max_leaves=8,
)


@given(nests, nests)
def test_arbitrary_input_gives_a_cosine_or_our_own_error(grads, labels):
    for call in (lambda: cosine_matrix(grads), lambda: accordance(grads, labels)):
        try:
            outcome = bool((call().abs() <= 1).all())
        except (TypeError, ValueError) as error:
            outcome = str(error).startswith(("grads", "labels", "Every value"))
        assert outcome


@given(st.lists(small, min_size=2, max_size=2), small, st.lists(small, max_size=3))
def test_the_native_module_checks_its_own_arguments(offsets, size, classes):
    sparse = extension.native.SparseEntry(torch.ones(2, 3), offsets, size)
    entries = ((sparse,), (torch.ones(max(size, 0)),))
    answer = None
    with contextlib.suppress(ValueError):
        answer = extension.native.accordance(entries, False, 2, kernels._allocate, classes, [])
    fits = offsets[0] >= 0 and offsets[0] + 3 <= offsets[1] <= size - 3
    assert (answer is not None) == (fits and len(classes) == 2 and set(classes) <= {0, 1})
