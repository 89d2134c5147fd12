"""What this machine, or the container around this process, really has."""

import math
import os
import platform
import re
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# Of NVIDIA, whose device file may come only with its first use, and of AMD, WSL and Jetson.
_GPU_DRIVERS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/kfd", "/dev/dxg", "/dev/nvmap")


def cores() -> int:
    """Physical cores, within the process's affinity and the container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0] > 0:
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def free_memory() -> int:
    """Bytes that can still be taken, counting the page cache as free."""
    limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))


def accelerators() -> dict[str, int]:
    """Each one's free bytes, by its torch name."""
    if sys.platform == "linux" and not any(Path(name).exists() for name in _GPU_DRIVERS):
        return {}  # Importing torch to be told so would take seconds.
    import torch

    if torch.backends.mps.is_available():
        return {"mps": min(torch.mps.recommended_max_memory(), free_memory())}
    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {f"cuda:{index}": torch.cuda.mem_get_info(index)[0] for index in devices}


def capability(device: str) -> tuple[int, int]:
    """CUDA's, or (0, 0) for any other device."""
    if not device.startswith("cuda"):
        return 0, 0
    import torch

    return torch.cuda.get_device_capability(device)


def device_name(device: str) -> str:
    if "cuda" not in device:
        return device
    import torch

    return f"{device} ({torch.cuda.get_device_name(device)})"


def processor() -> str:
    info = _read(Path("/proc/cpuinfo"))
    fields = ("model name", "cpu family", "model", "CPU part")
    found = (re.search(rf"^{field}\s*: (.+)$", info, re.MULTILINE) for field in fields)
    return " ".join([platform.machine(), *(match[1] for match in found if match)])


def _numbers(*names: str) -> list[int]:
    words = " ".join(_read(_CGROUP / name) for name in names).split()
    return [int(word) for word in words if word.lstrip("-").isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
