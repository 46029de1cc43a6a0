"""The ``info`` command."""

import argparse

import torch

from floodingx_ext._accordance import native, why_no_kernel


def _devices() -> dict[torch.device, str]:
    devices = {torch.device("cpu"): f"{torch.get_num_threads()} threads"}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for index in range(torch.accelerator.device_count() if accelerator else 0):
        assert accelerator is not None
        name = torch.cuda.get_device_name(index) if accelerator.type == "cuda" else "accelerator"
        devices[torch.device(accelerator.type, index)] = name
    return devices


def _path(device: torch.device) -> str:
    if device.type == "mps":
        return f"copied to the CPU, then {_path(torch.device('cpu'))}"
    if cause := why_no_kernel(device):
        return f"plain torch ({cause})"
    return f"{native.instruction_set()} kernel" if device.type == "cpu" else "CUDA kernel"


def add_arguments(_: argparse.ArgumentParser) -> None:
    pass


def run(_: argparse.Namespace) -> None:
    print(f"module: {native.__file__}")
    print(f"torch: {torch.__version__}")
    print(f"CPU kernels that run here: {', '.join(native.instruction_sets())}")
    print(f"CUDA kernel: {native.CUDA_BUILD or 'not built'}")
    for device, description in _devices().items():
        print(f"{device} ({description}): {_path(device)}")
