"""The Arm kernels, cross-compiled and run in an emulator."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import specrouter
from tests.live import program

pytestmark = pytest.mark.builds

SOURCE = Path(specrouter.__file__).parent / "backends" / "native" / "csrc"
FLAGS = ["-std=c++20", "-O3", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{SOURCE}"]
UNITS = {
    "portable": [SOURCE / "kernels" / "table.cpp", "-DISA=portable"],
    "neon_dot": [SOURCE / "kernels" / "table.cpp", "-DISA=neon_dot", "-march=armv8.2-a+dotprod"],
    "check": [Path(__file__).with_name("kernels_check.cpp")],
    **{name: [SOURCE / f"{name}.cpp"] for name in ("arena", "cpu", "matrix", "repack", "threads")},
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    compiler, folder = program("aarch64-linux-gnu-g++"), tmp_path_factory.mktemp("arm")

    def build(name):
        subprocess.run([compiler, *FLAGS, "-c", *UNITS[name], "-o", folder / name], check=True)
        return folder / name

    with ThreadPoolExecutor(2) as workers:
        objects = list(workers.map(build, UNITS))
    subprocess.run([compiler, "-static", "-pthread", *objects, "-o", folder / "all"], check=True)
    return folder / "all"


@pytest.mark.parametrize(
    ("cpu", "sets"), [("neoverse-n1", ["neon_dot", "portable"]), ("cortex-a72", ["portable"])]
)
def test_each_arm_cpu_gets_kernels_that_it_can_run_and_they_are_right(check, cpu, sets):
    done = subprocess.run(
        [program("qemu-aarch64"), "-cpu", cpu, check], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()) == (0, sets), done.stderr
