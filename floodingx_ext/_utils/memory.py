"""How much memory a device can still give."""

import re
from pathlib import Path

import torch


def available_bytes(device: torch.device) -> int | None:
    """Return None where that cannot be told; the allocator then has the last word."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    # Linux promises more than it has, and kills the process that takes it at its word.
    report, cap = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if device.type != "cpu" or not report.exists():
        return None
    limits = [int(kb) * 1024 for kb in re.findall(r"MemAvailable:\s*(\d+)", report.read_text())]
    if cap.exists():
        limits += map(int, re.findall(r"\d+", cap.read_text()))
    return min(limits, default=None)


def describe_bytes(size: float) -> str:
    unit, scale = next((u for u in (("GB", 1e9), ("MB", 1e6)) if size >= u[1]), ("bytes", 1))
    return f"{size / scale:,.{0 if scale == 1 else 1}f} {unit}"
