"""The source package becomes a wheel, which does the main job far from the checkout."""

import os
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


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.mark.parametrize("compiler", [True, False], ids=["compiler", "no-compiler"])
def test_an_installed_wheel_answers(source, tmp_path, compiler):
    environment = {
        name: value for name, value in os.environ.items() if name != "SKBUILD_CMAKE_DEFINE"
    }
    environment |= {} if compiler else {"CXX": str(tmp_path / "missing")}
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-cache-dir",
        source,
        cwd=tmp_path,
        env=environment,
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        *tmp_path.glob("*.whl"),
    )
    # The dependencies are borrowed, but not their folder's hooks, which lead to the checkout.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    for name in ("profiles/smollm2.json", "profiling/prompts.jsonl", "server/dashboard/page.js"):
        assert (packages / "specrouter" / name).is_file()
    question = ["What is the capital of France?", "--pool", "smollm2-small", "--max-tokens", "12"]
    done = run(python.with_name("specrouter"), "generate", *question, cwd=tmp_path)
    assert "Paris" in done.stdout
    assert ("native on cpu" in done.stderr) == compiler
    assert ("slower on a CPU: the C++ extension is missing" in done.stderr) != compiler
