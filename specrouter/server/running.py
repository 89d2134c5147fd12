"""Runs the server until it is told to stop, or its engine fails."""

import asyncio
import atexit
import gc
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from specrouter.errors import EngineError

log = logging.getLogger(__name__)

_LAST_WORDS_S = 2  # For failed requests to send their errors.
SILENCE_S = 30  # For a connection to send a request's whole header.
# The engine gives up the GIL dozens of times in a round, and waits this long each time that
# another thread is busy with a large request. Python's own interval is 5 ms.
_SWITCH_S = 0.0002


def favour_the_engine() -> None:
    """For a process that has loaded its models, and is about to serve."""
    sys.setswitchinterval(_SWITCH_S)
    gc.collect()
    gc.freeze()  # Going over the objects of torch and transformers stops every stream.
    atexit.register(gc.unfreeze)


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no more requests, and running ones get `drain_s` to finish."""

    def __init__(self, app: ASGIApp, drain_s: float, stop: Callable[[EngineError], None]) -> None:
        wait = int(drain_s) + 1 + _LAST_WORDS_S
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=wait))
        self._drain_s = drain_s
        self._stop = stop
        self._silent: dict[Any, float] = {}  # When each idle connection was first seen so.

    def serve_on(self, listener: socket.socket) -> None:
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has stopped, which would count as a failure.
            signal.signal(signal.SIGTERM, lambda *_: None)
        self.run([listener])

    async def on_tick(self, counter: int) -> bool:
        """uvicorn times only the silence after a response, and any byte stops that clock."""
        if counter % 10 == 0:
            now, before, self._silent = time.monotonic(), self._silent, {}
            for connection in list[Any](self.server_state.connections):
                cycle = getattr(connection, "cycle", None)  # Its latest request.
                if cycle is None or cycle.response_complete:
                    key = connection, cycle
                    self._silent[key] = before.get(key, now)
                    if now - self._silent[key] > SILENCE_S:
                        connection.transport.close()
        return await super().on_tick(counter)

    def leave(self, *_: object) -> None:
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if running := len(self.server_state.tasks):
            log.info("Finishing %d requests, for at most %g s", running, self._drain_s)
        reason = EngineError("the server is shutting down")
        deadline = asyncio.get_running_loop().call_later(self._drain_s, self._stop, reason)
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()
