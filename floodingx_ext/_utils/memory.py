"""How much memory a device can still give."""

import re
from pathlib import Path

import torch

_ROOT = Path("/")
# By the controller's folder, which version 2 of cgroups lacks: a group's limit, its use, and the
# prefix in memory.stat of the figures that include the groups below it.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_bytes(device: torch.device) -> int | None:
    """Return None where that cannot be told; the allocator then has the last word."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    # Linux promises more than it has, and kills the process that takes it at its word.
    found = re.findall(r"MemAvailable:\s*(\d+)", _read(_ROOT / "proc/meminfo"))
    groups = re.findall(r"(?m)^\d+:(memory|):/(.*)$", _read(_ROOT / "proc/self/cgroup"))
    # A container often sees its own group as the top of the tree, so all above count too.
    rooms = (
        _room_in(_ROOT / "sys/fs/cgroup" / kind / level, kind)
        for kind, group in groups
        for level in (group, *Path(group).parents)
    )
    free = [int(kb) * 1024 for kb in found]
    return min([*free, *(room for room in rooms if room is not None)], default=None)


def _room_in(folder: Path, kind: str) -> int | None:
    limit_file, use_file, prefix = _CGROUP_NAMES[kind]
    limit = _read(folder / limit_file).strip()
    if not limit.isdigit():  # "max", or a group that does not control memory
        return None
    # The use includes cached files, which Linux drops before it kills.
    reclaimable = rf"(?m)^{prefix}(?:active_file|inactive_file|slab_reclaimable) (\d+)$"
    cached = sum(map(int, re.findall(reclaimable, _read(folder / "memory.stat"))))
    used = max(int(_read(folder / use_file) or 0) - cached, 0)
    return max(int(limit) - used, 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def describe_bytes(size: float) -> str:
    unit, scale = next((u for u in (("GB", 1e9), ("MB", 1e6)) if size >= u[1]), ("bytes", 1))
    return f"{size / scale:,.{0 if scale == 1 else 1}f} {unit}"
