"""These tests need FLOODINGX_TEST_DEVICE, which installs the stand-in device."""

import pytest
import torch

from tests import standin

if standin.DEVICE:
    from tests.finetune.fixtures import *  # noqa: F403
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def device():
    return torch.device(standin.DEVICE, 0)
