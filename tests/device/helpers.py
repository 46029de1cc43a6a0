import re
import shlex

import pytest

from tests import standin
from tests.reference import ROOT

only_mps = pytest.mark.skipif(standin.DEVICE != "mps", reason="it is about MPS")


def waits_of(call):
    before = standin.waits()
    call()
    return standin.waits() - before


def readme_blocks(language, page="README.md"):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def readme_commands():
    lines = "".join(readme_blocks("bash")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("floodingx ")]
