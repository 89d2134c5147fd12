"""What this machine, or the container around this process, really has."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")
_PROCESSORS = Path("/sys/devices/system/cpu")
_SYSCTL = Path("/usr/sbin/sysctl")
_CONTEXT_BYTES = 512 << 20  # About what a CUDA context takes of a GPU, once a model is put there.
# Of NVIDIA, whose device file may come only with its first use, and of AMD, WSL and Jetson.
_GPU_DRIVERS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/kfd", "/dev/dxg", "/dev/nvmap")


def cores() -> int:
    """Physical cores, within the process's affinity and the quotas of its cgroups.

    A Mac's efficiency cores are left out: every loop would end by waiting for one of them.
    """
    limits = [_performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if allowed := _allowed_processors():  # The hardware threads of one core count once.
        limits.append(len({_read(cpu / "topology/thread_siblings_list") or cpu for cpu in allowed}))
    for group in _cgroups("cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            # With a thread too many, all are stopped for the end of every period.
            limits.append(max(1, quota[0] // quota[1]))
    return min(limits)


def numa_nodes() -> list[int]:
    """Those that have a processor on which this process may run."""
    links = (link for cpu in _allowed_processors() for link in cpu.glob("node[0-9]*"))
    return sorted({int(link.name.removeprefix("node")) for link in links})


def free_memory() -> int:
    """Bytes that can still be taken, counting the page cache as free."""
    rooms = [int(psutil.virtual_memory().available)]
    for group in _cgroups("memory"):
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
        stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        for name in ("active_file", "inactive_file"):  # Version 1 has children's under total_.
            used -= int(stat.get(f"total_{name}", stat.get(name, 0)))
        rooms += (limit - used for limit in limits)
    return max(0, min(rooms))


def accelerators() -> dict[str, int]:
    """Each one's free bytes, by its torch name."""
    if sys.platform == "linux" and not any(Path(name).exists() for name in _GPU_DRIVERS):
        return {}  # Importing torch to be told so would take seconds.
    import torch

    if torch.backends.mps.is_available():
        return {"mps": min(torch.mps.recommended_max_memory(), free_memory())}
    devices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {f"cuda:{index}": _free_on_gpu(index) for index in devices}


def _free_on_gpu(index: int) -> int:
    """Asking CUDA opens a context, which holds memory on that GPU even if no model goes there."""
    import torch

    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):  # It knows no AMD card, MIG instance or unified memory.
            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(index).uuid  # The two number cards differently.
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            return max(0, int(pynvml.nvmlDeviceGetMemoryInfo(handle).free) - _CONTEXT_BYTES)
    return torch.cuda.mem_get_info(index)[0]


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
    on_mac = _sysctl("machdep.cpu.brand_string").values()
    return " ".join([platform.machine(), *(match[1] for match in found if match), *on_mac])


def _performance_cores() -> int:
    """Of a Mac that has levels of cores, or else 0. More than one level may be fast."""
    values = _sysctl("hw")
    levels = (f"hw.perflevel{level}" for level in range(int(values.get("hw.nperflevels", 0))))
    fast = (level for level in levels if values.get(f"{level}.name") != "Efficiency")
    return sum(int(values.get(f"{level}.physicalcpu", 0)) for level in fast)


def _sysctl(name: str) -> dict[str, str]:
    """What macOS says under that name. Other systems say nothing."""
    if platform.system() == "Darwin":
        with suppress(OSError):
            done = subprocess.run([_SYSCTL, name], capture_output=True, text=True)
            return dict(re.findall(r"^(\S+): (.*)$", done.stdout, re.MULTILINE))
    return {}


def _allowed_processors() -> list[Path]:
    """Their folders, on Linux."""
    numbers = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return [_PROCESSORS / f"cpu{number}" for number in numbers]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, whose limits all hold."""
    entries = (line.split(":", 2) for line in _read(_PROCESS / "cgroup").splitlines())
    groups = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    name = controller if controller in groups else ""  # Version 2 has one tree, with no name.
    if name not in groups:
        return
    for line in _read(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if (kind == "cgroup" and name in options.split(",")) or (kind == "cgroup2" and not name):
            # A container may have only its own part of the tree mounted.
            for group in (groups[name], *groups[name].parents):
                if group.is_relative_to(root):
                    yield mount / group.relative_to(root)


def _numbers(folder: Path, *names: str) -> list[int]:
    """From those of the files that exist: each version of cgroups has its own."""
    words = " ".join(_read(folder / name) for name in names).split()
    return [int(word) for word in words if word.lstrip("-").isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
