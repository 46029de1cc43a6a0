"""A stand-in for a GPU: host memory and the CPU's kernels under a real dispatch key of torch.

FLOODINGX_TEST_DEVICE=mps or cuda installs it when this package is imported, which must happen
before torch is. Without the variable, the import has no effect. It needs Linux and a CPU build of
torch. tests/standin/README.md says what it can show and what it cannot.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

DEVICE = os.environ.get("FLOODINGX_TEST_DEVICE") or None
FOLDER = Path(__file__).resolve().parent


def waits() -> int:
    """How often the host has needed a value from the device, or has synchronised with it."""
    return _count(library.standin_waits)


def bytes_to_host() -> int:
    return _count(library.standin_bytes_to_host)


def uploads() -> int:
    """The copies to the device without `non_blocking`. CUDA waits for its stream at these too."""
    return _count(library.standin_uploads)


def _count(function) -> int:
    function.restype = ctypes.c_int64
    return function()


def _build(torch_folder: Path) -> Path:
    import fcntl

    sources = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    path = FOLDER.parents[1] / f"build/standin/{importlib.metadata.version('torch')}-{digest}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC"]
            command += ["-isystem", torch_folder / "include", FOLDER / "standin.cpp"]
            command += ["-L", torch_folder / "lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", path.with_suffix(".part")], check=True)
            path.with_suffix(".part").rename(path)
    return path


def _load() -> ctypes.CDLL:
    if DEVICE not in ("mps", "cuda"):
        raise ValueError(f"FLOODINGX_TEST_DEVICE is {DEVICE!r}, but must be 'mps' or 'cuda'.")
    if "torch" in sys.modules:
        raise ImportError("Import tests.standin before torch, which looks for devices only once.")
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    if sys.platform != "linux" or (torch_folder / "lib/libtorch_cuda.so").exists():
        raise ImportError("The stand-in needs Linux and a CPU build of torch.")
    # By path, so that one build serves every environment that has this version of torch.
    ctypes.CDLL(str(torch_folder / "lib/libtorch_cpu.so"))
    loaded = ctypes.CDLL(str(_build(torch_folder)))
    loaded.standin_install(DEVICE == "cuda")
    return loaded


def _allow_storages() -> None:
    """torch.load and deepcopy make bare storages, which a CPU build does only on the CPU."""
    import torch

    def new(cls, *arguments, device=None, **options):
        if device is not None and torch.device(device).type == DEVICE:
            return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()
        return torch._C.StorageBase.__new__(cls, *arguments, device=device, **options)

    torch.UntypedStorage.__new__ = new


if DEVICE:
    library = _load()
    _allow_storages()
    importlib.import_module(f"{__name__}.{DEVICE}").install()
