"""Runs outside programs where they can reach only our server, and see nothing of the user's."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.live import eventually, program

ROOT = Path(__file__).parents[2]
# Those of package.json, which `make test-clients` installs without running their scripts.
PACKAGES = ROOT / "build/clients/node_modules"
_BINARIES = {
    "codex": "@openai/codex-linux-*/vendor/*/bin/codex",
    "opencode": "opencode-linux-*/bin/opencode",
    "claude": "@anthropic-ai/claude-code-linux-*/claude",
}
HOME = "/home/user"  # As a client sees it.
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives")
NO_TELEMETRY_OR_UPDATES = {
    "DO_NOT_TRACK": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}


def binary(name):
    if not (found := sorted(PACKAGES.glob(_BINARIES[name]))):
        stop = pytest.fail if os.environ.get("NEED_PROGRAMS") else pytest.skip
        stop(f"needs {name}: run `make test-clients`")
    return found[0]


@contextmanager
def isolated_server(command, log):
    """Starts it in a new network namespace, which has only loopback. Yields its process's id."""
    unshare = [program("unshare"), "--user", "--map-root-user", "--net"]
    shell = ["sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh"]
    with (
        log.open("w") as file,
        subprocess.Popen([*unshare, *shell, *command], cwd=ROOT, stderr=file) as process,
    ):
        try:
            eventually(lambda: "Serving" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield process.pid
        finally:
            process.terminate()


def sandbox(server, home):
    """The start of a command that runs in that server's network, in `home`'s project. Its files
    are `home`, the clients and the system's programs, and what it starts ends with it."""
    enter = [program("nsenter"), f"--target={server}", "--user", "--net", "--preserve-credentials"]
    options = ["--unshare-all", "--share-net", "--die-with-parent", "--uid", "1000", "--clearenv"]
    options += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for folder in _SYSTEM:
        options += ["--ro-bind-try", folder, folder]
    options += ["--ro-bind", PACKAGES, "/opt", "--bind", home, HOME, "--chdir", f"{HOME}/project"]
    variables = {"HOME": HOME, "PATH": f"{HOME}/bin:/usr/bin:/bin"}
    for name, value in (variables | NO_TELEMETRY_OR_UPDATES).items():
        options += ["--setenv", name, value]
    return [*enter, program("bwrap"), *options]


def run_beside(server, script, home):
    """Runs a shell script in the sandbox, and returns its output."""
    done = subprocess.run(
        [*sandbox(server, home), "bash", "-ec", script],
        env={},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        start_new_session=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_home(home):
    for folder in ("bin", "project"):
        (home / folder).mkdir(parents=True)
    for name in _BINARIES:
        (home / "bin" / name).symlink_to("/opt" / binary(name).relative_to(PACKAGES))
    return home
