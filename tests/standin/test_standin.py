"""The stand-in itself: it must refuse and count what the real device would."""

import io

import pytest
import torch

from tests import standin
from tests.standin import DEVICE

pytestmark = pytest.mark.skipif(not DEVICE, reason="needs FLOODINGX_TEST_DEVICE")


def test_torch_chooses_the_device():
    assert torch.accelerator.current_accelerator(check_available=True).type == DEVICE
    assert str(torch.ones(1, device=DEVICE).device) == f"{DEVICE}:0"


@pytest.mark.parametrize(
    ("expression", "waits"),
    [
        ("(x @ x + x.sum()).softmax(0)", 0),
        ("torch.where(x > 1, x, 0)", 0),
        ("x[x.long()]", 0),
        ("x.repeat_interleave(x.long(), output_size=6)", 0),
        ("x.cpu()", 1),
        ("x.tolist()", 1),
        ("x[0].item()", 1),
        ("bool(x.any())", 1),
        ("torch.equal(x, x)", 1),
        ("x.nonzero()", 1),
        ("x[x > 1]", 1),
        ("x.index_put((x > 1,), x[:2])", 1),
        ("x.masked_select(x > 1)", 1),
        ("x.unique()", 1),
        ("x.unique_consecutive()", 1),
        ("x.long().bincount()", 1),
        ("x.repeat_interleave(x.long())", 1),
        ("torch.accelerator.synchronize()", 1),
    ],
)
def test_waits_are_counted(expression, waits):
    x, before = torch.arange(4.0, device=DEVICE), standin.waits()
    eval(expression, {"torch": torch, "x": x})
    assert standin.waits() - before == waits


def test_copies_are_counted():
    before = standin.bytes_to_host(), standin.uploads()
    (torch.ones(5).to(DEVICE) * 2).cpu()
    assert (standin.bytes_to_host(), standin.uploads()) == (before[0] + 20, before[1] + 1)


def test_it_refuses_what_the_device_would():
    x = torch.ones(2, 2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        x @ torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="for generator but found 'cpu'"):
        x.normal_(generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    if DEVICE == "mps":
        with pytest.raises(TypeError, match="float64"):
            x.double()


def test_it_has_a_random_state_of_its_own():
    module = torch.get_device_module(DEVICE)
    on_cpu, on_device = torch.get_rng_state(), module.get_rng_state()
    first = torch.rand(9, device=DEVICE)
    assert not torch.equal(torch.rand(9, device=DEVICE), first)
    assert torch.equal(torch.get_rng_state(), on_cpu)
    module.set_rng_state(on_device)
    assert torch.equal(torch.rand(9, device=DEVICE), first)
    seeded = torch.rand(9, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(3))
    assert torch.equal(seeded.cpu(), torch.rand(9, generator=torch.Generator().manual_seed(3)))


def test_a_transformer_trains_and_is_saved_as_on_the_cpu():
    def trained(device):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 8), layer, torch.nn.Conv1d(3, 2, 1))
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
        model(torch.arange(9, device=device).view(3, 3)).square().mean().backward()
        optimizer.step()
        torch.save(model.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    found = trained(DEVICE)
    assert {tensor.device.type for tensor in found.values()} == {DEVICE}
    torch.testing.assert_close(found, trained("cpu"), check_device=False)


def test_sparse_gradients_are_as_on_the_cpu():
    def gradient(device):
        table = torch.nn.Embedding(5, 2, sparse=True).to(device)
        for rows in ([1, 3, 1], [4, 3]):
            table(torch.tensor(rows, device=device)).sum().backward()
        return table.weight.grad.coalesce() * 2

    found = gradient(DEVICE)
    assert (found.is_sparse, found.values().device.type) == (True, DEVICE)
    assert found.indices().tolist() == [[1, 3, 4]]
    assert torch.equal(found.to_dense().cpu(), gradient("cpu").to_dense())
