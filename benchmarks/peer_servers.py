"""Starts llama-server, or a server like it, and keeps servers out of each other's turns."""

import shlex
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import httpx

from specrouter.bench.arms import Arm
from tests.live import free_port


@contextmanager
def peer_server(command: str) -> Iterator[str]:
    """Gives its URL once it is healthy. The port is added to the command."""
    port = free_port()
    url, words = f"http://127.0.0.1:{port}", [*shlex.split(command), "--port", str(port)]
    with (
        httpx.Client(trust_env=False) as http,
        subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get(f"{url}/health").is_success:
                        break
                time.sleep(0.02)
            else:
                raise SystemExit(f"This ended with {process.returncode}: {command}")
            yield url
        finally:
            process.kill()


def settle(arms: Iterable[Arm]) -> None:
    """An idle SpecRouter measures its drafters, which must not slow the next arm."""
    processes = {arm.process for arm in arms if arm.process}
    time.sleep(0.6)  # It begins after half a second.
    while True:
        for process in processes:
            process.cpu_percent()
        time.sleep(0.3)
        if all(process.cpu_percent() < 20 for process in processes):
            return
