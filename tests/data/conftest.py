from tests.finetune.fixtures import *  # noqa: F403
