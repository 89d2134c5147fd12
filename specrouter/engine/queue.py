"""The requests in the engine, and the one place where the schedule's grants take effect."""

from collections.abc import Callable, Iterator

from specrouter.engine.budget import Budget
from specrouter.engine.generation import Generation
from specrouter.engine.schedule import Claim, schedule, sent_back
from specrouter.kv.cache import KvCache


class Queue:
    def __init__(self, target: str, cache: KvCache, max_running: int) -> None:
        self.running: list[Generation] = []  # The best placed first.
        self.preemptions = 0
        self._target = target
        self._pages = cache.pools[target].size
        self._bound = cache.near[target].bound if target in cache.near else None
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
            generation.transcript.adopt_prefix()
        before = set(self.running)
        claims = [self._claim(g, g in before, budget) for g in self._all]
        near = self._bound.pages if self._bound else 0
        grants = schedule(claims, self._pages, self._max_running, budget.ms, near)
        rows = {self._all[index]: count for index, count in grants.rows.items()}
        self.running, budget.ms = list(rows), grants.spare_ms

        for generation in before - rows.keys():
            generation.transcript.release()
            self.preemptions += 1
        # Cached pages are all claimed before any is taken to be written over.
        for generation in rows.keys() - before:
            if not generation.transcript.promise(self._target):
                make_room()
            generation.transcript.adopt_prefix()
        for transcript in (generation.transcript for generation in rows):
            if not transcript.reserve([self._target], len(transcript.tokens)):
                make_room()
                reserved = transcript.reserve([self._target], len(transcript.tokens))
                assert reserved, "the schedule granted pages that do not exist"
        # What was just given back may have let a prompt skip further than its claim said.
        return {g: min(count, g.transcript.lag(self._target)) for g, count in rows.items()}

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
        transcript = generation.transcript
        pages, computed = transcript.resumable(self._target)
        rows, scoring = len(transcript.tokens) - computed, generation.unscored > 0
        return Claim(
            *generation.owners,
            running,
            pages,
            transcript.pages_needed - len(pages),
            rows - scoring,  # The last row scores no token of the prompt.
            budget.row_ms(computed, rows, scoring),
            streaming=rows == 1 and generation.produced > 0,
            next_page=transcript.shareable(self._target, computed),
            near=self._bound.needs(transcript.pages_needed) if self._bound else 0,
        )
