"""The state of recurrent layers, which cannot forget a token.

So a state takes in only whole pages of committed tokens. The near pages hold the inputs of later
positions, which each pass replays, and roll back as any others do. A state is never written twice:
a pass that moves it writes another. So a failed pass spoils nothing, and any state can be cached.
"""

from specrouter.kv.near import NONE, Digests, NearPool, NearState
from specrouter.models.executor import PAGE_SIZE, Near

_OPENING = 8  # A prompt's last tokens open the answer, and the next turn may render them otherwise.
_PAST_MARK = 2 * PAGE_SIZE  # How far a pass may go beyond a mark, where its state stays.
_WORTH_A_STATE = 4  # Pages of a common beginning.


class Recurrence(NearState):
    """It leaves states in the cache at its marks, and wherever the request ends or is preempted."""

    def __init__(self, pool: NearPool, digest: Digests | None, prompt: int) -> None:
        super().__init__(pool, digest)
        self._state = self._next = NONE  # The first has taken in the pages before `_first`,
        self._settle = 0  # and the second will have taken in this many.
        self._prompt_mark = (prompt - _OPENING) // PAGE_SIZE if digest else 0
        self._common_mark = 0

    def resume_point(self, least: int, most: int) -> int:
        assert self._digest
        find, points = self._pool.states.find, range(most, least, -1)
        return next((n for n in points if find(self._digest(n - 1)) is not None), least)

    def resume(self, pages: int) -> None:
        assert self._digest
        state = self._pool.states.share(self._digest(pages - 1))
        self._give_back(self._table[self._first :])
        self._table, self._first = [NONE] * pages, pages
        self._replace(state)

    def awaited(self, computed: int) -> int:
        return max(computed // PAGE_SIZE, self._prompt_mark - 1)

    def expect(self, pages: int) -> None:
        if pages >= self._first + _WORTH_A_STATE:
            self._common_mark = pages

    def farthest(self, final: int) -> int:
        return self._mark() * PAGE_SIZE + _PAST_MARK

    def prepare(self, end: int, final: int | None) -> Near:
        self._settle = 0 if final is None else min(final // PAGE_SIZE, self._mark())
        self._extend(end, self._settle)
        near = self._near(self._table)
        if self._settle <= self._first:
            return near
        if self._next == NONE:
            self._next = self._pool.states.take()
        return near._replace(into=self._next, settle=self._settle * PAGE_SIZE)

    def passed(self, final: int) -> None:
        if self._first < self._settle <= final // PAGE_SIZE:
            at_mark, state, self._next = self._settle == self._mark(), self._next, NONE
            self._replace(state)
            self._drop_before(self._settle)
            if at_mark:
                self._publish()

    def trim(self, pages: int) -> None:
        if not pages:
            self._publish()
            self._replace(NONE)
        super().trim(pages)
        self._settle = 0

    def _near(self, pages: list[int], fork: int = NONE) -> Near:
        return Near(pages, fork, self._state, self._first * PAGE_SIZE)

    def _mark(self) -> int:
        """The next, in pages."""
        marks = (self._prompt_mark, self._common_mark, 1 << 40)
        return min(mark for mark in marks if mark > self._first)

    def _publish(self) -> None:
        if self._digest and self._state != NONE:
            self._pool.states.publish(self._state, self._digest(self._first - 1))

    def _replace(self, state: int) -> None:
        for old in {self._state, self._next} - {NONE}:
            self._pool.states.release(old)
        self._state, self._next = state, NONE
