import math

import pytest
import torch

from floodingx_ext import flood


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("value", "slope"), [(0.125, -1), (0.25, 1), (0.5, 1)])
def test_the_step_is_reversed_only_below_the_level(value, slope, as_tensor):
    loss = torch.tensor(value, requires_grad=True)
    flooded = flood(loss, torch.tensor(0.25) if as_tensor else 0.25)
    flooded.backward()
    assert (flooded.item(), loss.grad.item()) == (abs(value - 0.25) + 0.25, slope)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_loss_above_the_level_keeps_its_bits(dtype):
    for loss in (torch.rand(200) + 0.11).to(dtype):
        assert flood(loss, 0.1).item() == loss.item()
        assert flood(loss, 0.1).dtype == dtype


def test_nan_stays_nan():
    assert flood(torch.tensor(math.nan), 0.1).isnan()


@pytest.mark.parametrize(
    ("loss", "level", "error", "message"),
    [
        (torch.ones(4), 0.1, ValueError, r"loss.mean\(\)"),
        (0.5, 0.1, TypeError, "loss must be a floating-point tensor"),
        (torch.tensor(1), 0.1, TypeError, "not torch.int64"),
        (torch.tensor(1.0), "0.1", TypeError, "level must be a number"),
        (torch.tensor(1.0), -0.1, ValueError, "at least 0"),
        (torch.tensor(1.0), math.nan, ValueError, "finite"),
        (torch.tensor(1.0), torch.ones(2), ValueError, "one number"),
    ],
)
def test_bad_input(loss, level, error, message):
    with pytest.raises(error, match=message):
        flood(loss, level)
