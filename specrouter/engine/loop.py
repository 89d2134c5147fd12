"""The thread that runs the scheduler. Other threads reach it only through its inbox."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from specrouter.engine.generation import Listener
from specrouter.engine.request import Request
from specrouter.engine.scheduler import Scheduler
from specrouter.errors import EngineError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_AFTER_S = 0.5  # A shorter pause is a client between two requests.


class Engine:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._door = threading.Lock()  # Nothing enters the inbox once `_stopped` is set.
        self._stopped: EngineError | None = None
        self._thread = threading.Thread(target=self._run, name="specrouter-engine", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._stopped is None

    def submit(self, request: Request, listener: Listener) -> None:
        self._post(lambda: self._scheduler.add(request, listener))

    def cancel(self, *requests: Request) -> None:
        """Harmless for those that have finished."""
        with suppress(EngineError):
            self._post(lambda: self._scheduler.cancel(set(requests)))

    def call(self, function: Callable[[Scheduler], T]) -> Future[T]:
        """Runs a function on the engine's thread, between two rounds."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(self._scheduler))
                except Exception as error:
                    future.set_exception(error)

        self._post(run)
        return future

    def close(self) -> None:
        """Fails the requests that are left, and waits for the pass under way."""
        self._stop(EngineError("the engine is shut down"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, message: Callable[[], object]) -> None:
        with self._door:
            if self._stopped:
                raise EngineError(str(self._stopped))
            self._inbox.put(message)

    def _stop(self, reason: EngineError) -> None:
        with self._door:
            self._stopped = self._stopped or reason
            self._inbox.put(lambda: None)

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as error:
            log.exception("The engine stopped")
            self._stop(EngineError(f"the engine stopped: {first_line(error)}"))
        assert self._stopped
        self._read_inbox(0)
        self._scheduler.fail_all(self._stopped)

    def _serve(self) -> None:
        scheduler, prober, idle = self._scheduler, self._scheduler.prober, False
        while not self._stopped:
            if scheduler.queue:
                scheduler.run_round()
                idle = False
                self._read_inbox(0)
            elif not prober.is_due(idle=True):
                self._read_inbox(None)
            elif not self._read_inbox(0 if idle else _IDLE_AFTER_S):
                idle = True
                prober.advance(idle)

    def _read_inbox(self, wait_s: float | None) -> bool:
        """Handles every message, and says whether there was one."""
        try:
            message = self._inbox.get(timeout=wait_s)
        except Empty:
            return False
        message()
        while not self._inbox.empty():
            self._inbox.get()()
        return True
