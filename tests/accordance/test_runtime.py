"""Living beside torch.compile, threads, forks and the environment."""

import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from floodingx_ext import accordance, cosine_matrix, flood, gram
from floodingx_ext._accordance import extension
from tests import reference
from tests.reference import ROOT, assert_near, run_python


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_results_are_right_inside_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def measure(flat, labels):
        grads = [[row * 2] for row in flat]
        return accordance(grads, labels) + 1, cosine_matrix(grads), gram(grads)

    for labels in ([0, 1, 1], [0, 1, 0, 2]):
        flat = torch.randn(len(labels), 7)
        value, cosines, dots = measure(flat, torch.tensor(labels))
        assert_near(value, reference.accordance(flat, labels) + 1)
        assert_near(cosines, reference.cosines(flat))
        assert_near(dots, 4 * flat.double() @ flat.double().T)


@pytest.mark.slow
def test_flood_traces_whole():
    compiled = torch.compile(flood, backend="aot_eager", fullgraph=True)
    for level, slope in [(0.25, 1), (0.75, -1), (0.5, 1), (torch.tensor(1.0), -1)]:
        loss = torch.tensor(0.5, requires_grad=True)
        compiled(loss, level).backward()
        assert loss.grad == slope


def test_calls_from_several_threads_do_not_mix():
    inputs = [torch.randn(3, 100_000) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for flat, cosines in zip(inputs, pool.map(cosine_matrix, inputs), strict=True):
            assert_near(cosines, reference.cosines(flat))


def test_python_runs_while_the_kernel_does():
    # With switching off, this thread runs only when the worker gives up the GIL of its own accord.
    flat, ticks, done = torch.ones(4_000_000).expand(48, -1), 0, threading.Event()
    worker = threading.Thread(target=lambda: (gram(flat), done.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker.start()
        while not done.wait(0.0005):
            ticks += 1
    finally:
        sys.setswitchinterval(interval)
    assert ticks > 12  # more than the few torch calls around the kernel could allow


def test_flushing_denormals_changes_no_bit():
    flat = torch.rand(2, 100_000) * 1e-40
    expected = gram(flat)
    torch.set_flush_denormal(True)
    try:
        assert torch.equal(gram(flat), expected)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.slow
def test_a_forked_child_finishes():
    script = """
import os, signal, torch
from floodingx_ext import gram
torch.set_num_threads(2)
flat = torch.ones(2, 1_000_000)
gram(flat)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(gram(flat)[0, 1].item() != 1_000_000)
print(os.wait()[1])
"""
    assert run_python("-c", script).stdout == "0\n"


@pytest.mark.slow
def test_importing_needs_torch_alone():
    script = (
        "import sys, torch; before = set(sys.modules); import floodingx_ext; "
        "print({m.split('.')[0] for m in set(sys.modules) - before} - set(sys.stdlib_module_names))"
    )
    assert run_python("-c", script).stdout == "{'floodingx_ext'}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("FLOODINGX_CPU_ISA", "baseline", "baseline True"),
        ("FLOODINGX_CPU_ISA", "mmx", "FLOODINGX_CPU_ISA is 'mmx', but this machine runs"),
        ("FLOODINGX_BACKEND", "torch", " False"),
        ("FLOODINGX_BACKEND", "gpu", "must be 'native' or 'torch'"),
    ],
)
def test_switches_in_the_environment(variable, value, expected):
    script = "from floodingx_ext._accordance.extension import *;"
    script += "print(native.instruction_set(), KERNELS_ENABLED)"
    result = run_python("-c", script, env={**os.environ, variable: value})
    assert expected in result.stdout + result.stderr


@pytest.mark.slow
def test_our_dlpack_structs_match_torchs_header():
    include = Path(torch.__file__).parent / "include"
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{include}", f"-I{ROOT / 'csrc'}"]
    result = subprocess.run(
        [*command, ROOT / "tests/native/dlpack_layout.cpp"], capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.slow
def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    ignore = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "floodingx_ext", tmp_path / "floodingx_ext", ignore=ignore)
    assert (
        "python setup.py build_ext" in run_python("-c", "import floodingx_ext", cwd=tmp_path).stderr
    )


@pytest.mark.slow
def test_a_missing_compiler_says_what_to_install(tmp_path):
    pytest.importorskip("cmake")
    environment = {**os.environ, "CXX": str(tmp_path / "missing")}
    result = run_python("setup.py", "build_ext", "--build-temp", tmp_path, env=environment)
    assert result.returncode != 0
    assert "apt install g++" in " ".join(result.stderr.split())


@pytest.mark.parametrize("count", [2, 4])
def test_the_gram_of_few_float32_gradients_has_the_digits_of_float64(count):
    flat = torch.randn(count, 5000, generator=torch.Generator().manual_seed(0))
    assert_near(gram(flat), flat.double() @ flat.double().T, 1e-9)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)
def test_the_instruction_sets_are_those_that_linux_reports():
    flags = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[1].split()
    needs = {
        "avx512": "avx512f avx512bw avx512dq avx512vl fma f16c",
        "avx2": "avx2 fma f16c",
        "baseline": "",
    }
    expected = [name for name, needed in needs.items() if set(needed.split()) <= set(flags)]
    assert extension.native.instruction_sets() == expected
