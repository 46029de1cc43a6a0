"""A private name of another library that has moved gives a fallback or a clear error."""

import pytest
from torch.utils.data import DataLoader

from floodingx_ext import probe_accordance
from tests.models import loss_of, make_batch, make_model
from tests.reference import run_python


@pytest.mark.slow
def test_the_package_works_without_the_private_names_that_it_reads_at_import():
    program = """
import torch, torch._compile, torch._dynamo
kept = torch._compile._disable_dynamo, torch._is_functional_tensor
del torch._compile._disable_dynamo, torch._is_functional_tensor
import floodingx_ext
torch._compile._disable_dynamo, torch._is_functional_tensor = kept  # torch itself needs them
step = torch.compile(lambda g: floodingx_ext.Flooding(torch.nn.Linear(1, 1), 2)(g), backend="eager")
print(step(torch.tensor(1.0)).item(), floodingx_ext.gram(torch.ones(3, 2).T[:, ::2]).sum().item())
"""
    result = run_python("-c", program)
    assert result.stdout.split() == ["3.0", "8.0"], result.stderr


def test_a_loader_whose_iterator_is_kept_elsewhere_is_refused():
    model, loader = make_model(), DataLoader([make_batch([0, 1])] * 2, batch_size=None)
    del loader._iterator
    with pytest.raises(ImportError, match=r"relies on DataLoader\._iterator"):
        probe_accordance(model, loss_of(model), loader)
