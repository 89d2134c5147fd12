"""Limits from cgroup trees laid out as Linux shows them, and GPUs that stand in for real ones."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from specrouter.backends.cards import may_use_gpu
from specrouter.models import machine
from specrouter.models.pool_file import ModelSpec, PoolSpec
from tests import tiny

GB = 10**9
SERVICE = "system.slice/llm.service"
UNIFIED = "30 24 0:26 / {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
SPLIT = (
    "31 24 0:27 {root} {top}/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
    "33 24 0:29 / {top}/unified rw - cgroup2 cgroup2 rw"
)


def version_2(group):
    return {
        f"{group}/cpu.max": "250000 100000",
        f"{group}/memory.max": 8 * GB,
        f"{group}/memory.high": "max",
        f"{group}/memory.current": 5 * GB,
        f"{group}/memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}",
    }


def version_1(group):
    return {
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": 250000,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": 8 * GB,
        f"memory/{group}/memory.usage_in_bytes": 5 * GB,
        f"memory/{group}/memory.stat": f"active_file 1\ntotal_active_file {3 * GB}",
    }


def in_both(group):
    return f"4:memory:{group}\n2:cpu,cpuacct:{group}\n0::{group}"


UNLIMITED = {f"{SERVICE}/cpu.max": "max 100000", f"{SERVICE}/memory.max": "max"}
LAYOUTS = {
    "a service": (f"0::/{SERVICE}", UNIFIED, "/", version_2(SERVICE)),
    "its slice": (f"0::/{SERVICE}", UNIFIED, "/", version_2("system.slice") | UNLIMITED),
    "a container": ("0::/", UNIFIED, "/", version_2(".")),
    "an old service": (in_both(f"/{SERVICE}"), SPLIT, "/", version_1(SERVICE)),
    "an old container": (in_both("/docker/1f"), SPLIT, "/docker/1f", version_1(".")),
    "a service in that": (in_both("/docker/1f/llm"), SPLIT, "/docker/1f", version_1("llm")),
}


@pytest.fixture
def limits_under(tmp_path, monkeypatch):
    """Cores and free bytes, on a machine with 64 cores and 100 GB."""
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(machine, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))

    def limits(groups, mounts, root, files):
        mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.format(top=tmp_path, root=root)
        for name, text in (files | {"cgroup": groups, "mountinfo": mounts}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return machine.cores(), machine.free_memory()

    return limits


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_limit_is_found_wherever_it_is_set(limits_under, layout):
    assert limits_under(*LAYOUTS[layout]) == (2, 6 * GB)  # Two and a half, rounded down.


def test_only_limits_on_this_process_count_and_the_tightest_wins(limits_under):
    assert (machine.cores(), machine.free_memory()) == (64, 100 * GB)  # There are no cgroups.
    service = f"0::/{SERVICE}", UNIFIED, "/"
    assert limits_under(*service, UNLIMITED | version_2("user.slice")) == (64, 100 * GB)
    tighter = {"system.slice/cpu.max": "50000 100000", f"{SERVICE}/memory.high": 3 * GB}
    assert limits_under(*service, version_2(SERVICE) | tighter) == (1, GB)


@pytest.mark.parametrize(
    ("allowed", "cores", "nodes"),
    [(range(8), 4, [0, 1]), ([0, 4, 1, 5], 2, [0]), ([1, 2, 3], 3, [0, 1]), ([7], 1, [1])],
)
def test_cores_and_nodes_are_those_of_the_allowed_processors(
    limits_under, tmp_path, monkeypatch, allowed, cores, nodes
):
    """Two nodes have two cores each, and each core has two hardware threads."""
    for number in range(8):
        folder, core = tmp_path / f"cpu{number}", number % 4
        (folder / f"node{core // 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology" / "thread_siblings_list").write_text(f"{core},{core + 4}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: allowed)
    assert (machine.cores(), machine.numa_nodes()) == (cores, nodes)


@pytest.mark.parametrize(
    ("levels", "cores"),
    [
        ({"Performance": 8, "Efficiency": 4}, 8),
        ({"Super": 6, "Performance": 12}, 18),
        ({}, 64),  # A Mac that has one kind of core need not list it.
    ],
)
def test_a_mac_counts_only_its_performance_cores(
    limits_under, tmp_path, monkeypatch, levels, cores
):
    lines = ["machdep.cpu.brand_string: Apple M2 Max", "hw.physicalcpu: 64"]
    lines += [f"hw.nperflevels: {len(levels)}"] * bool(levels)
    for level, (name, count) in enumerate(levels.items()):
        lines += [f"hw.perflevel{level}.physicalcpu: {count}", f"hw.perflevel{level}.name: {name}"]
    (tmp_path / "values").write_text("\n".join(lines))
    (sysctl := tmp_path / "sysctl").write_text(f'#!/bin/sh\ngrep "^$1" {tmp_path}/values\n')
    sysctl.chmod(0o755)
    monkeypatch.setattr(machine, "_SYSCTL", sysctl)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    assert machine.cores() == cores
    assert machine.processor().endswith(" Apple M2 Max")
    sysctl.unlink()
    assert machine.cores() == 64


def test_cuda_is_asked_for_free_memory_only_where_nvml_cannot_say(monkeypatch):
    def by_uuid(uuid):
        if uuid != "GPU-card-0":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    contexts = []
    monkeypatch.setattr(machine, "_GPU_DRIVERS", ["/"])
    for owner, name, stand_in in (
        (torch.backends.mps, "is_available", lambda: False),
        (torch.cuda, "is_available", lambda: True),
        (torch.cuda, "device_count", lambda: 2),
        (torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=f"card-{i}")),
        (torch.cuda, "mem_get_info", lambda i: contexts.append(i) or (5 * GB, 9 * GB)),
        (pynvml, "nvmlInit", lambda: None),
        (pynvml, "nvmlDeviceGetHandleByUUID", by_uuid),
        (pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(free=20 * GB)),
    ):
        monkeypatch.setattr(owner, name, stand_in)
    assert machine.accelerators() == {"cuda:0": 20 * GB - 2**29, "cuda:1": 5 * GB}
    assert contexts == [1]


def test_a_pool_that_is_kept_on_the_cpu_leaves_the_gpus_alone(folder, monkeypatch):
    monkeypatch.setattr(machine, "accelerators", lambda: pytest.fail("it asked the GPUs"))
    assert "big" in tiny.pool_of(folder / "big", backend="native").models


@pytest.mark.parametrize(
    ("target", "drafter", "backend", "expected"),
    [
        ({}, {}, "auto", True),
        ({}, {}, "native", False),
        ({}, {"backend": "torch"}, "native", True),
        ({"device": "cpu"}, {}, "torch", True),
        ({"device": "cpu"}, {"backend": "native"}, "torch", False),
        ({"device": "cpu"}, {"from_target": True}, "auto", False),
    ],
)
def test_any_model_that_could_go_to_a_gpu_makes_its_pool_ask(target, drafter, backend, expected):
    pool = PoolSpec("p", ModelSpec("t", "t", **target), (ModelSpec("d", "d", **drafter),))
    assert may_use_gpu(pool, backend) == expected
