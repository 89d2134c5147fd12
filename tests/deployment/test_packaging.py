"""The source package becomes a wheel, which does the main job far from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.builds

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(wheel, folder):
    """Into a new environment, whose `specrouter` command is returned."""
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # The dependencies are borrowed, but not their folder's hooks, which lead to the checkout.
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("profiles/smollm2.json", "profiling/prompts.jsonl", "server/dashboard/page.js"):
        assert (packages / "specrouter" / name).is_file()
    return python.with_name("specrouter")


def log_of_an_answer(command):
    """No compiler is on the path."""
    question = ["What is the capital of France?", "--pool", "smollm2-small", "--max-tokens", "12"]
    environment = os.environ | {"PATH": str(command.parent)}
    done = run(command, "generate", *question, cwd=command.parent, env=environment)
    assert "Paris" in done.stdout
    return done.stderr


def test_make_wheels_leaves_one_wheel_for_every_python_that_answers_natively(tmp_path):
    run("make", "wheels", f"DIST={tmp_path / 'dist'}", f"PYTHON={sys.executable}", cwd=ROOT)
    [wheel] = (tmp_path / "dist").iterdir()
    assert "-cp311-abi3-" in wheel.name
    if sys.platform == "linux":
        assert int(re.search(r"manylinux_2_(\d+)", wheel.name)[1]) <= 28
    log = log_of_an_answer(install(wheel, tmp_path))
    assert "native on cpu" in log
    assert "C++ extension" not in log


def test_an_install_without_a_compiler_answers_and_warns(tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "missing")}
    environment.pop("SKBUILD_CMAKE_DEFINE", None)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, env=environment)
    [wheel] = tmp_path.glob("*.whl")
    log = log_of_an_answer(install(wheel, tmp_path))
    assert "native on cpu" not in log
    assert "slower on a CPU: the C++ extension is missing. Install a C++20 compiler" in log
