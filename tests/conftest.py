import functools
import gc
import importlib.util
import os
from pathlib import Path

from tests import standin  # before torch

# isort: split
import pytest
import torch
from hypothesis import HealthCheck, settings

from floodingx_ext._accordance import extension
from tests.reference import ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FLOODINGX_TEST_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests of an extra that is not installed. scripts/test-attack runs those of [attack].
WITHOUT_TEXTATTACK = ("test_exact.py", "test_gates.py")
NEEDED_BY = {
    "transformers": ["finetune", "data", "robustness", "typed_keywords.py"],
    "datasets": ["data", "finetune/test_two_runs.py"],
    "openpyxl": ["data"],
    "pandas": ["finetune/test_stored_run.py", "robustness"],
    "sklearn": ["robustness"],
    "scipy": ["cli/test_options.py", "finetune/test_train.py", "typed_keywords.py"],
    "matplotlib": ["finetune/test_train.py"],
    "accelerate": ["device/test_attack.py"],
    "textattack": [
        f"robustness/{path.name}"
        for path in (ROOT / "tests/robustness").glob("test_*.py")
        if path.name not in WITHOUT_TEXTATTACK
    ],
}
collect_ignore = [
    path
    for name, paths in NEEDED_BY.items()
    if not importlib.util.find_spec(name)
    for path in paths
]


# The scripts name the folder, and then nothing may be missing from it.
TEST_BUILD = Path(os.environ.get("FLOODINGX_TEST_DIR", ROOT / "build/tests"))
INSTRUMENTED = os.environ.get("FLOODINGX_TEST_NATIVE")


def built(pattern):
    found = list(TEST_BUILD.glob(pattern))
    if not found:
        give_up = pytest.fail if "FLOODINGX_TEST_DIR" in os.environ else pytest.skip
        give_up(f"{pattern} is not in {TEST_BUILD}; scripts/test builds it")
    return found[0]


@functools.cache
def load_native(path):
    spec = importlib.util.spec_from_file_location(f"{Path(path).name.split('.')[0]}._native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    extension.connect(module)
    return module


if INSTRUMENTED:
    extension.native = load_native(INSTRUMENTED)

HAS_GPU = bool(extension.native.CUDA_BUILD) and torch.cuda.is_available() and not standin.DEVICE
KERNELS = [*extension.native.instruction_sets(), "emulated"]
if HAS_GPU or standin.DEVICE == "cuda":
    KERNELS.append("cuda")


def skip_on_standin(tensor, lacking):
    if tensor.device.type == standin.DEVICE:
        pytest.skip(f"the stand-in has no {lacking}")


def pytest_addoption(parser):
    parser.addoption("--only-standin", action="store_true", help="run only what needs a stand-in")
    parser.addoption("--must-run", action="store_true", help="fail if every test is skipped")


def pytest_collection_finish():
    # Each run of Trainer calls gc.collect, which would walk every object of the imported libraries.
    gc.freeze()


def pytest_sessionfinish(session, exitstatus):
    gc.unfreeze()  # or Triton's bindings report leaks at exit
    if exitstatus == pytest.ExitCode.OK and session.config.getoption("--must-run"):
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        if not reporter.stats.get("passed"):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


def pytest_collection_modifyitems(config, items):
    def chosen(item):
        return set(map(str, item.callspec.params.values())) if hasattr(item, "callspec") else set()

    def needs_standin(item):
        return item.path.parent.name in ("device", "standin") or "cuda" in chosen(item)

    def is_too_large(item):
        emulated = {"emulated"} if HAS_GPU else {"emulated", "cuda"}
        return item.get_closest_marker("large") and emulated & chosen(item)

    items[:] = [item for item in items if not is_too_large(item)]
    if config.getoption("--only-standin"):
        items[:] = filter(needs_standin, items)


def use_backend(name, monkeypatch):
    """The name "emulated" stands for the CUDA sources, run on CPU tensors by the shim."""
    native, previous = extension.native, extension.native.instruction_set()
    if name == "torch":
        monkeypatch.setattr(extension, "KERNELS_ENABLED", False)
    elif name == "emulated":
        monkeypatch.setattr(extension, "native", load_native(built("emulated.*")))
    elif name == "cuda":
        torch.set_default_device("cuda")
    else:
        native.select_instruction_set(name)
    yield name
    torch.set_default_device(None)
    native.select_instruction_set(previous)


@pytest.fixture(params=[*KERNELS, "torch"])
def backend(request, monkeypatch):
    """Runs the test on every path that this machine can take."""
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """As `backend`, without the plain-torch path."""
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _seed_and_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
