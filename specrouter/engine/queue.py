"""The requests in the engine, and the one place where the schedule's grants take effect."""

from collections.abc import Callable, Iterator

from specrouter.engine.budget import Budget
from specrouter.engine.generation import Generation
from specrouter.engine.schedule import Claim, schedule, sent_back
from specrouter.kv.sequence import KvCache


class Queue:
    def __init__(self, target: str, cache: KvCache, max_running: int) -> None:
        self.running: list[Generation] = []  # The best placed first.
        self.preemptions = 0
        self._target = target
        self._pages = cache.pools[target].size
        self._max_running = max_running
        self._all: list[Generation] = []

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Generation]:
        return iter(self._all)

    def add(self, generation: Generation) -> None:
        self._all.append(generation)

    def grant(self, budget: Budget, make_room: Callable[[], None]) -> dict[Generation, int]:
        """Decides who runs and with how many of the target's rows, and gives them their pages.

        `make_room` frees the pages that anything outside the queue holds.
        """
        for generation in self.running:
            generation.sequence.adopt_prefix()
        before = set(self.running)
        claims = [self._claim(g, g in before, budget) for g in self._all]
        grants = schedule(claims, self._pages, self._max_running, budget.ms)
        rows = {self._all[index]: count for index, count in grants.rows.items()}
        self.running, budget.ms = list(rows), grants.spare_ms

        for generation in before - rows.keys():
            generation.sequence.release()
            self.preemptions += 1
        # Cached pages are all claimed before any is taken to be written over.
        for generation in rows.keys() - before:
            generation.sequence.adopt_prefix()
        for sequence in (generation.sequence for generation in rows):
            if not sequence.reserve([self._target], len(sequence.tokens)):
                make_room()
                reserved = sequence.reserve([self._target], len(sequence.tokens))
                assert reserved, "the schedule granted pages that do not exist"
        return rows

    def sweep(self) -> list[Generation]:
        """Forgets the requests that have ended, and returns them."""
        ended = [generation for generation in self._all if generation.finished]
        running = set(self.running)
        for generation in running.intersection(ended):
            queue = [Claim(*g.owners, g in running, (), 0, 0, 0) for g in self._all]
            self._all = [self._all[i] for i in sent_back(queue, self._all.index(generation))]
        if ended:
            self._all = [generation for generation in self._all if not generation.finished]
            self.running = [generation for generation in self.running if not generation.finished]
        return ended

    def _claim(self, generation: Generation, running: bool, budget: Budget) -> Claim:
        sequence = generation.sequence
        pages, computed = sequence.resumable(self._target)
        rows, scoring = len(sequence.tokens) - computed, generation.unscored > 0
        return Claim(
            *generation.owners,
            running,
            pages,
            sequence.pages_needed - len(pages),
            rows - scoring,  # The last row scores no token of the prompt.
            budget.row_ms(computed, rows, scoring),
            streaming=rows == 1 and generation.produced > 0,
            next_page=sequence.shareable(computed),
        )
