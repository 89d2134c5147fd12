"""A real server in its own process, on a free port of the loopback address."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


@contextmanager
def served(*arguments: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [
        str(Path(sys.executable).with_name("specrouter")),
        "serve",
        "--port",
        "0",
        *arguments,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            found = (re.search(r"Serving .* at (\S+)/v1", line) for line in server.stderr)
            url = next(filter(None, found))[1]
            news = (line for line in server.stderr if not line.startswith("request "))
            threading.Thread(target=lambda: list(map(print, news)), daemon=True).start()
            yield url, psutil.Process(server.pid)
        finally:
            server.terminate()
            server.wait()
