"""The extension, cross-compiled for Apple Silicon. Nothing here can run it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.live import program

pytestmark = pytest.mark.builds

ROOT = Path(__file__).parents[2]
MACH_O_FOR_ARM64 = bytes.fromhex("cffaedfe 0c000001")
# zig takes minutes to build its C++ library, so this links as C and leaves symbols open. That also
# does the job of nanobind's file of Python's symbols. zig's linker takes neither it nor -bundle.
COMPILER = """#!/bin/bash
set -- "${{@/#-bundle/-shared}}"
case " $* " in
*" -c "*) exec "{zig}" c++ -target aarch64-macos.14.0 "$@" ;;
*) exec "{zig}" cc -target aarch64-macos.14.0 "${{@/#-Wl,@*/-s}}" -undefined dynamic_lookup ;;
esac
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_wheels_extension_builds_for_a_mac_with_the_dot_product_kernels(tmp_path):
    nanobind, ziglang = pytest.importorskip("nanobind"), pytest.importorskip("ziglang")
    compiler = tmp_path / "c++"
    zig = Path(ziglang.__file__).with_name("zig")
    compiler.write_text(COMPILER.format(zig=zig))
    compiler.chmod(0o755)
    settings = {
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_PROCESSOR": "arm64",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_INSTALL_NAME_TOOL": program("false"),  # CMake wants one, and does not run it.
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
        "SKBUILD_SABI_VERSION": "3.11",
        "SPECROUTER_WERROR": "ON",
    }
    cmake, build = program("cmake"), tmp_path / "build"
    run(cmake, "-S", ROOT, "-B", build, *(f"-D{name}={value}" for name, value in settings.items()))
    run(cmake, "--build", build, "--parallel", "2")

    module = (build / "_core.abi3.so").read_bytes()
    assert module.startswith(MACH_O_FOR_ARM64)
    assert b"\0neon_dot\0" in module  # The name that those kernels give themselves.
    assert b"\0hw.optional.arm.FEAT_DotProd\0" in module  # What is asked before they are chosen.
