"""The requests in the engine, and the one place where places and rows are granted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from specrouter.engine.budget import Budget
from specrouter.engine.fair_share import Claim, Demand, admit, sent_back, share_rows
from specrouter.engine.generation import Generation
from specrouter.kv.cache import KvCache
from specrouter.kv.pages import PagePool
from specrouter.kv.transcript import Transcript


@dataclass(slots=True)
class _TargetPages:
    transcript: Transcript
    pool: PagePool

    @property
    def count(self) -> int:
        return self.transcript.text.pages

    def cached(self, index: int) -> int | None:
        text = self.transcript.text
        return self.pool.find(text.digest(index)) if index < text.reusable_pages else None

    def found(self) -> list[int]:
        return self.transcript.target.resumable()[0]


class Queue:
    def __init__(self, target: str, cache: KvCache, max_running: int) -> None:
        self.running: list[Generation] = []  # The best placed first.
        self.preemptions = 0
        self._target = target
        self._pool = cache.pools[target]
        self._limits = cache.local[target].limits if target in cache.local else None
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
            generation.transcript.resume()
        before, local = set(self.running), self._limits.pages if self._limits else 0
        admitted = admit(self._claims(), self._pool.size, self._max_running, local)
        self.running = [self._all[index] for index in admitted]

        for generation in before.difference(self.running):
            generation.transcript.release()
            self.preemptions += 1
        # Cached pages are all claimed before any is taken to be written over.
        for generation in (g for g in self.running if g not in before):
            if not generation.transcript.target.promise():
                make_room()
            generation.transcript.resume()
        for transcript in (generation.transcript for generation in self.running):
            if not transcript.reserve([self._target], len(transcript.tokens)):
                make_room()
                reserved = transcript.reserve([self._target], len(transcript.tokens))
                assert reserved, "a request was admitted to pages that do not exist"
        rows, budget.ms = share_rows([self._demand(g, budget) for g in self.running], budget.ms)
        return dict(zip(self.running, rows, strict=True))

    def sweep(self) -> list[Generation]:
        """Forgets the requests that have ended, and returns them."""
        ended = [generation for generation in self._all if generation.finished]
        for generation in set(self.running).intersection(ended):
            order = sent_back(self._claims(), self._all.index(generation))
            self._all = [self._all[index] for index in order]
        if ended:
            self._all = [generation for generation in self._all if not generation.finished]
            self.running = [generation for generation in self.running if not generation.finished]
        return ended

    def _claims(self) -> list[Claim]:
        running, limits = set(self.running), self._limits
        return [
            Claim(
                *generation.owners,
                generation in running,
                _TargetPages(generation.transcript, self._pool),
                limits.needs(generation.transcript.text.pages) if limits else 0,
            )
            for generation in self._all
        ]

    def _demand(self, generation: Generation, budget: Budget) -> Demand:
        state, scoring = generation.transcript.target, generation.unscored > 0
        rows = len(generation.transcript.tokens) - state.computed
        return Demand(
            *generation.owners,
            rows - scoring,  # The last row scores no token of the prompt.
            budget.row_ms(state.computed, rows, scoring),
            streaming=rows == 1 and generation.produced > 0,
            next_page=state.next_page(),
        )
