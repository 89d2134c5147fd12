"""Lets the pools of one server use its cores in turn."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LATELY_S = 1.0


class TimeSharing:
    """A first-come, first-served lock. An engine holds it for whole rounds, so that no wait is
    counted as the latency of a pass."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()  # Threads. The first has its turn.
        self._previous = 0, 0.0, 0.0  # Its thread, its end, and the length of its last round.

    @property
    def is_free(self) -> bool:
        return not self._line

    @property
    def is_contended(self) -> bool:
        """For the thread that has its turn: whether another waits, or has just had one."""
        thread, ended, _ = self._previous
        lately = thread != threading.get_ident() and time.monotonic() - ended < _LATELY_S
        return lately or len(self._line) > 1

    @contextmanager
    def turn(self) -> Iterator[Callable[[], bool]]:
        """Gives a function to ask, after each round, whether there is time for another.

        A turn lasts as long as the round before it did, so a small model is not held to the pace
        of a large one.
        """
        me = threading.get_ident()
        with self._changed:
            self._line.append(me)
            self._changed.wait_for(lambda: self._line[0] == me)
        round_began = time.monotonic()
        until = round_began + self._previous[2]

        def may_go_on() -> bool:
            nonlocal round_began
            now = time.monotonic()
            if goes_on := now < until or len(self._line) == 1:
                round_began = now
            return goes_on

        try:
            yield may_go_on
        finally:
            with self._changed:
                now = time.monotonic()
                self._previous = self._line.popleft(), now, now - round_began
                self._changed.notify_all()
