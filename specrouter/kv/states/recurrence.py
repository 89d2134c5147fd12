"""The state of recurrent layers, which cannot forget a token.

So a state takes in only whole pages of committed tokens. The local pages hold the inputs of later
positions, which each pass replays, and roll back as any others do. A state is never written twice:
a pass that moves it writes another. So a failed pass spoils nothing, and any state can be cached.
"""

from specrouter.kv.pages import PagePool
from specrouter.kv.states.local import NONE, LocalPool, LocalState
from specrouter.kv.text import Text
from specrouter.models.executor import PAGE_SIZE, Local

_OPENING = 8  # A prompt's last tokens open the answer, and the next turn may render them otherwise.
_PAST_MARK = 2 * PAGE_SIZE  # How far a pass may go beyond a mark, where its state stays.
_WORTH_A_STATE = 4  # Pages of a common beginning.
_INTERVAL = 32  # Pages between a prompt's states, unless they would take over a quarter of all.


class Recurrence(LocalState):
    """It leaves states in the cache wherever the request ends or is preempted, and at its marks:
    after the system text, at intervals, near the prompt's end, and after a common beginning."""

    def __init__(self, pool: LocalPool, text: Text) -> None:
        super().__init__(pool, text)
        self._state = self._next = NONE  # The first has taken in the pages before `_first`,
        self._next_pages = 0  # and the second will have taken in this many.
        self._prompt_mark = 0 if text.scope is None else (text.committed - _OPENING) // PAGE_SIZE
        self._common_mark = 0
        interval = max(_INTERVAL, -(-self._prompt_mark // (1 + pool.limits.states // 4)))
        self._marks = [*range(interval, self._prompt_mark - _WORTH_A_STATE, interval)]
        system_mark = self._prompt_mark and _end_of(pool.after_system, text.tokens) // PAGE_SIZE
        if _WORTH_A_STATE <= system_mark < self._prompt_mark:
            self._marks.append(system_mark)

    def resume_point(self, least: int, most: int) -> int:
        find, points = self._pool.states.find, range(most, least, -1)
        return next((n for n in points if find(self._text.digest(n - 1)) is not None), least)

    @property
    def prefix_cache(self) -> PagePool:
        return self._pool.states

    def resumes_from(self, pages: int) -> range:
        return range(pages - 1, pages)

    def resume(self, pages: int) -> None:
        state = self._pool.states.share(self._text.digest(pages - 1))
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

    def prepare(self, end: int, final: int | None) -> Local:
        self._next_pages = 0 if final is None else min(final // PAGE_SIZE, self._mark())
        self._extend(end, self._next_pages)
        local = self._local(self._table)
        if self._next_pages <= self._first:
            return local
        if self._next == NONE:
            self._next = self._pool.states.take()
        return local._replace(into=self._next, until=self._next_pages * PAGE_SIZE)

    def passed(self, final: int) -> None:
        if self._first < self._next_pages <= final // PAGE_SIZE:
            at_mark, state, self._next = self._next_pages == self._mark(), self._next, NONE
            self._replace(state)
            self._drop_before(self._next_pages)
            if at_mark:
                self._publish()

    def trim(self, pages: int) -> None:
        if not pages:
            self._publish()
            self._replace(NONE)
        super().trim(pages)
        self._next_pages = 0

    def _local(self, pages: list[int], fork: int = NONE) -> Local:
        return Local(pages, fork, self._state, self._first * PAGE_SIZE)

    def _mark(self) -> int:
        """The next, in pages."""
        marks = (*self._marks, self._prompt_mark, self._common_mark, 1 << 40)
        return min(mark for mark in marks if mark > self._first)

    def _publish(self) -> None:
        if self._text.scope is not None and self._state != NONE:
            self._pool.states.publish(self._state, self._text.digest(self._first - 1))

    def _replace(self, state: int) -> None:
        for old in {self._state, self._next} - {NONE}:
            self._pool.states.release(old)
        self._state, self._next = state, NONE


def _end_of(sought: list[int], tokens: list[int]) -> int:
    """Where it first ends, or 0."""
    if not sought:
        return 0
    start = "".join(map(chr, tokens)).find("".join(map(chr, sought)))
    return start + len(sought) if start >= 0 else 0
