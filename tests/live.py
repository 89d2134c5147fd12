"""Real servers on the loopback address, and the outside programs that some tests need."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import pytest
import uvicorn


@contextmanager
def serve_app(app, port=0):
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield http
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_process(*arguments, first=""):
    """`specrouter serve`, after the Python in `first`. `process.lines` gathers its log."""
    script = f"{first}\nfrom specrouter.cli.app import main; main()"
    command = [sys.executable, "-c", script, "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = process.lines = []
            while not (lines and (found := re.search(r"Serving .* at (\S+)/v1", lines[-1]))):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            reader = threading.Thread(
                target=lambda: [lines.append(x) for x in process.stderr], daemon=True
            )
            reader.start()
            with httpx.Client(base_url=found[1], trust_env=False, timeout=120) as http:
                yield process, http
        finally:
            process.terminate()
            process.wait(120)


def eventually(find, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def trip_the_guard(http):
    """With thresholds that no speculation can meet. Returns the rollout's report."""
    http.put("/admin/slo", json={"red_speedup": 100, "green_speedup": 100})
    http.put("/admin/rollout", json={"guard": True})

    def tripped():
        http.post("/v1/completions", json={"prompt": "a", "max_tokens": 200, "ignore_eos": True})
        report = http.get("/admin/rollout").json()
        return report["guard_tripped"] and report

    return eventually(tripped)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("NEED_PROGRAMS") else pytest.skip)(f"needs {name}")
    return path
