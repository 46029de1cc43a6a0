"""The limits: the fastest loops we can write that only move the bytes, or only multiply."""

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

from benchmarks.timing import fastest, time_calls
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
            "-ffp-contract=fast",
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


def sum_floor(columns: Sequence[Sequence[Tensor]], sums: Sequence[Tensor]) -> Callable[[], object]:
    """The same for adding all tensors of each column to its sum, on the CPU."""
    step = _PIECE_BYTES["cpu"] // 4
    pieces = [
        (min(step, total.nbytes - first) // 4, *(t.data_ptr() + first for t in (total, *column)))
        for column, total in zip(columns, sums, strict=True)
        for first in range(0, total.nbytes, step)
    ]
    table, library = torch.tensor(sorted(pieces, key=lambda piece: -piece[0])), _library("cpu")
    sizes = ctypes.c_int64(len(pieces)), ctypes.c_int64(len(columns[0]))

    def add(variant: int) -> None:
        if status := library.sum_pieces(
            _threads(), ctypes.c_void_p(table.data_ptr()), *sizes, variant
        ):
            raise RuntimeError(f"The floor of a sum failed with status {status}.")

    variants = [functools.partial(add, variant) for variant in range(library.sum_variant_count())]
    return fastest(variants, table.device)


def multiply_adds_per_second(device: torch.device) -> float:
    """Return the float32 peak: of a loop in registers on the CPU, and else of a matrix product."""
    if device.type == "cpu":
        function = _library("cpu").multiply_add
        function.restype = ctypes.c_int64
        call = functools.partial(function, _threads(), ctypes.c_int64(32 * torch.get_num_threads()))
        count = int(call())
    else:
        square = torch.ones(8192, 8192, device=device)
        call, count = functools.partial(torch.mm, square, square), 8192**3
    return count / time_calls({0: call}, device, rounds=3)[0].low * 1e3


@functools.cache
def _threads() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch_function("torch_parallel_for"))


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
    library, threads = _library(device.type), _threads()

    def read(variant: int) -> None:
        address = ctypes.c_void_p(table.data_ptr())
        if status := library.move_pieces(threads, address, ctypes.c_int64(len(pieces)), variant):
            raise RuntimeError(f"The read floor failed with status {status}.")

    variants = [functools.partial(read, variant) for variant in range(library.variant_count())]
    return fastest(variants, device)
