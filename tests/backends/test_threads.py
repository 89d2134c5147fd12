"""The native thread pool."""

import subprocess
from pathlib import Path

import pytest

import specrouter
from tests.live import program

SOURCE = Path(specrouter.__file__).parent / "backends" / "native" / "csrc"


@pytest.mark.builds
def test_every_task_runs_once_and_thread_sanitizer_finds_no_race(tmp_path):
    files = [Path(__file__).with_name("threads_check.cpp"), SOURCE / "threads.cpp"]
    flags = ["-std=c++20", "-O1", "-fsanitize=thread", f"-I{SOURCE}", "-o", tmp_path / "check"]
    subprocess.run([program("c++"), *flags, *files], check=True)
    # Older sanitizers cannot start where the system randomises many bits of an address.
    command = [program("setarch"), "-R", tmp_path / "check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
