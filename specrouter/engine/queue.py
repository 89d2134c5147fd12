"""Which requests run, which wait, and who gives way when KV pages run out."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from specrouter.engine.generation import Generation


class Queue:
    """First come, first served. The oldest running request is never preempted."""

    def __init__(self, target: str, max_running: int) -> None:
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self.preemptions = 0
        self._target = target
        self._max_running = max_running

    def __bool__(self) -> bool:
        return bool(self.running or self.waiting)

    def __iter__(self) -> Iterator[Generation]:
        return chain(self.running, self.waiting)

    def admit(self) -> bool:
        """Starts waiting requests. False if one must wait for pages to hold its tokens."""
        while self.waiting and len(self.running) < self._max_running:
            sequence = self.waiting[0].sequence
            sequence.adopt_prefix()
            if not sequence.reserve([self._target], len(sequence.tokens)):
                sequence.release()
                return False
            self.running.append(self.waiting.popleft())
        return True

    def reserve(self, generation: Generation, models: Iterable[str], length: int) -> bool:
        """Preempts the newest requests until the pages are found. False if this one had to go."""
        while generation in self.running:
            if generation.sequence.reserve(models, length):
                return True
            newest = self.running.pop()
            newest.sequence.release()
            self.waiting.appendleft(newest)
            self.preemptions += 1
        return False

    def sweep(self) -> list[Generation]:
        """Forgets the requests that have ended, and returns them."""
        ended = [generation for generation in self if generation.finished]
        if ended:
            self.running = [generation for generation in self.running if not generation.finished]
            self.waiting = deque(g for g in self.waiting if not g.finished)
        return ended
