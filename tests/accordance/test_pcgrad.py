"""The PCGrad example."""

import copy

import pytest
import torch
from torch import nn

from examples import pcgrad
from tests.models import assert_same_grads


@pytest.mark.parametrize("seed", range(3))
def test_a_step_is_that_of_torchjd(seed):
    autojac = pytest.importorskip("torchjd.autojac")
    from torchjd.aggregation import PCGrad

    torch.manual_seed(seed)
    ours = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    theirs, x = copy.deepcopy(ours), torch.randn(16, 4)
    targets = torch.randn(16, 4) + torch.tensor([2, -2, 1, -1])  # so that the tasks conflict

    torch.manual_seed(seed)  # both draw the order of the projections
    pcgrad.pcgrad_backward((ours(x) - targets).square().mean(0).unbind(), ours)
    autojac.backward((theirs(x) - targets).square().mean(0))
    torch.manual_seed(seed)
    weights = autojac.jac_to_grad(list(theirs.parameters()), PCGrad())
    assert weights.max() > 1.5
    assert_same_grads(ours, theirs)


def test_the_example_learns_every_task(capsys):
    pcgrad.main()
    first, *_, last = (line.split()[-3:] for line in capsys.readouterr().out.splitlines())
    assert all(float(after) < float(before) / 10 for before, after in zip(first, last, strict=True))
