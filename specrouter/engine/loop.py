"""The thread that runs the scheduler. Other threads reach it only through its inbox."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from specrouter.engine.control import EngineControl
from specrouter.engine.generation import Listener
from specrouter.engine.request import Output, Request
from specrouter.engine.scheduler import Scheduler
from specrouter.errors import BusyError, EngineError, RequestError, SpecRouterError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

_IDLE_AFTER_S = 0.5  # A shorter pause is a client between two requests.
_WATCHES = 8  # Looks at a round within its time limit. A pause of the whole process costs one.


class Engine:
    def __init__(self, scheduler: Scheduler) -> None:
        self.failure: Future[EngineError] = Future()  # Set if the engine stops by itself.
        self._scheduler = scheduler
        self._control = EngineControl(scheduler)
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.RLock()  # Nothing enters the inbox once `_stopped` is set.
        self._stopped: EngineError | None = None
        # Those who wait are kept here, so that they can be told even if the engine's thread hangs.
        self._listeners: dict[object, Listener] = {}
        self._futures: set[Future[Any]] = set()
        self._round: object | None = None  # Names the work since the engine last made progress.
        self._thread = threading.Thread(target=self._run, name="specrouter-engine", daemon=True)
        self._thread.start()
        self._watchdog = threading.Thread(
            target=self._watch, name="specrouter-watchdog", daemon=True
        )
        self._watchdog.start()

    @property
    def is_running(self) -> bool:
        return self._stopped is None

    @contextmanager
    def expecting(self, count: int, listener: Listener) -> Iterator[None]:
        """Keeps places for requests being prepared. `listener` hears if the engine stops."""
        places = {object(): listener for _ in range(count)}
        with self._lock:
            self._check_room(count)
            self._listeners |= places
        try:
            yield
        finally:
            with self._lock:
                for place in places:
                    self._listeners.pop(place, None)

    def submit(self, listeners: Mapping[Request, Listener]) -> None:
        """Takes all of the requests, or none."""

        def add() -> None:
            for request in listeners:
                self._scheduler.add(request, partial(self._deliver, request))

        with self._lock:
            self._check_room(len(listeners))
            self._post(add)
            self._listeners.update(listeners.items())

    def cancel(self, *requests: Request) -> None:
        """Harmless for those that have finished."""
        with self._lock, suppress(EngineError):
            if live := {request for request in requests if self._listeners.pop(request, None)}:
                self._post(lambda: self._scheduler.cancel(live))

    def call(self, function: Callable[[EngineControl], T]) -> Future[T]:
        """Runs a function on the engine's thread, between two rounds."""
        future: Future[T] = Future()

        def run() -> None:
            with suppress(InvalidStateError):
                try:
                    future.set_result(function(self._control))
                except Exception as error:
                    future.set_exception(error)

        with self._lock:
            self._post(run)
            self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def stop(self, reason: EngineError) -> None:
        """Fails everything that is waiting, without waiting for the pass under way."""
        with self._lock:
            self._stopped = reason = self._stopped or reason
            self._inbox.put(lambda: None)
            listeners, self._listeners = self._listeners, {}
            for listener in listeners.values():
                listener(reason)
            for future in list(self._futures):
                with suppress(InvalidStateError):
                    future.set_exception(reason)

    def close(self) -> None:
        """Stops, and waits for the pass under way unless it hangs."""
        self.stop(EngineError("the engine is shut down"))
        if threading.current_thread() in (self._thread, self._watchdog):
            return
        while self._watchdog.is_alive() and not self.failure.done():  # It ends after the engine.
            self._watchdog.join(0.1)

    def _check_room(self, count: int) -> None:
        most = self._scheduler.options.max_running + self._scheduler.options.max_queue
        if self._stopped:
            raise EngineError(str(self._stopped))
        if count > most:
            raise RequestError(f"prompts × n must be at most {most}, the queue's size", "n")
        if len(self._listeners) + count > most:
            raise BusyError("the queue is full; try again shortly")

    def _post(self, message: Callable[[], object]) -> None:
        if self._stopped:
            raise EngineError(str(self._stopped))
        self._inbox.put(message)

    def _deliver(self, request: Request, output: Output | SpecRouterError) -> None:
        ends = isinstance(output, SpecRouterError) or output.finish_reason
        with self._lock:
            if listener := (self._listeners.pop if ends else self._listeners.get)(request, None):
                listener(output)

    def _fail(self, reason: EngineError) -> None:
        self.stop(reason)
        with suppress(InvalidStateError):
            self.failure.set_result(reason)

    def _watch(self) -> None:
        limit, seen, looks = self._scheduler.options.step_timeout, None, 0
        while self._thread.is_alive() and looks < _WATCHES:
            self._thread.join(limit / _WATCHES)
            looks = looks + 1 if self._round is not None and self._round is seen else 0
            seen = self._round
        if looks >= _WATCHES:
            self._fail(EngineError(f"a step has hung for {limit:g} s; see --step-timeout"))

    def _run(self) -> None:
        try:
            self._serve()
            self._round = None
            self._scheduler.close()
        except Exception as error:
            log.exception("The engine stopped")
            self._fail(EngineError(f"the engine stopped: {first_line(error)}"))

    def _watched(self, work: Callable[[], object]) -> None:
        """Rounds that get nowhere count as one that has not ended."""
        self._round = self._round or object()
        if work() or not self._scheduler.queue:
            self._round = None

    def _serve(self) -> None:
        scheduler, idle = self._scheduler, False
        while not self._stopped:
            if scheduler.queue:
                self._run_rounds()
                idle = False
            elif not (due := [chore for chore in scheduler.chores if chore.is_due(idle=True)]):
                self._round = None
                self._read_inbox(None)
            elif not self._read_inbox(0 if idle else _IDLE_AFTER_S):
                idle = True
                with scheduler.pool.time_sharing.turn():
                    self._watched(partial(due[0].advance, idle))

    def _run_rounds(self) -> None:
        """Until there are no requests, or it is another pool's turn."""
        with self._scheduler.pool.time_sharing.turn() as may_go_on:
            while True:
                self._watched(self._scheduler.run_round)
                self._read_inbox(0)
                if self._stopped or not (self._scheduler.queue and may_go_on()):
                    return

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
