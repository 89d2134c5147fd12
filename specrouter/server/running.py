"""Runs the server until it is told to stop, or its engine fails."""

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from specrouter.errors import EngineError

log = logging.getLogger(__name__)

_LAST_WORDS_S = 2  # For failed requests to send their errors.


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no more requests, and running ones get `drain_s` to finish."""

    def __init__(self, app: ASGIApp, drain_s: float, stop: Callable[[EngineError], None]) -> None:
        wait = int(drain_s) + 1 + _LAST_WORDS_S
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=wait))
        self._drain_s = drain_s
        self._stop = stop

    def serve_on(self, listener: socket.socket) -> None:
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has stopped, which would count as a failure.
            signal.signal(signal.SIGTERM, lambda *_: None)
        self.run([listener])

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
