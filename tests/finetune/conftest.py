import pytest

pytest.importorskip("transformers")

from tests.finetune.fixtures import *  # noqa: F403
