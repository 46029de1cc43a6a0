"""The floor: the fastest loop we can write that only moves the same bytes."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.timing import fastest
from floodingx_ext._accordance.extension import torch_function

_PIECE_BYTES = {"cpu": 4 << 20, "cuda": 128 << 10}


@functools.cache
def _library(device_type: str) -> ctypes.CDLL:
    if device_type == "cuda":
        command = ["nvcc", "-arch=native", "-Xcompiler=-fPIC", "floor.cu"]
    else:
        command = [
            *shlex.split(os.environ.get("CXX", "c++")),
            "-march=native",
            "-fPIC",
            "floor.cpp",
        ]
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "floor.so")
        command += ["-std=c++17", "-O3", "-shared", "-o", str(target)]
        subprocess.run(command, cwd=Path(__file__).parent, check=True)
        return ctypes.CDLL(str(target))


def read_floor(tensors: Sequence[Tensor]) -> Callable[[], object]:
    """Return a call that reads each of the dense ``tensors`` once, in the fastest way found."""
    return _floor(tensors, [None] * len(tensors))


def add_floor(tensors: Sequence[Tensor], sums: Sequence[Tensor]) -> Callable[[], object]:
    """The same for adding float32 ``tensors`` to ``sums``, on the CPU."""
    return _floor(tensors, sums)


def _floor(tensors: Sequence[Tensor], sums: Sequence[Tensor | None]) -> Callable[[], object]:
    device = tensors[0].device
    step = _PIECE_BYTES[device.type]
    pieces = [
        (
            tensor.data_ptr() + first,
            min(step, tensor.nbytes - first),
            0 if target is None else target.data_ptr() + first,
        )
        for tensor, target in zip(tensors, sums, strict=True)
        for first in range(0, tensor.nbytes, step)
    ]
    pieces.sort(key=lambda piece: -piece[1])  # the small ones last, to even out the threads
    table = torch.tensor(pieces, dtype=torch.int64, device=device)
    library, threads = _library(device.type), ctypes.c_void_p(torch_function("torch_parallel_for"))

    def read(variant: int) -> None:
        address = ctypes.c_void_p(table.data_ptr())
        if status := library.move_pieces(threads, address, ctypes.c_int64(len(pieces)), variant):
            raise RuntimeError(f"The read floor failed with status {status}.")

    variants = [functools.partial(read, variant) for variant in range(library.variant_count())]
    return fastest(variants, device)
