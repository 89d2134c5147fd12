"""One request's local pages of one model, and what windows and recurrences have in common."""

from abc import ABC, abstractmethod

from specrouter.kv.pages import PagePool
from specrouter.kv.text import Text
from specrouter.models.executor import PAGE_SIZE, Local
from specrouter.models.local_limits import LocalLimits

NONE = -1


class LocalPool:
    """Pages come and go as a request advances, so it is promised a number of them, and never holds
    more. Then there is always one to take."""

    def __init__(self, limits: LocalLimits) -> None:
        self.limits = limits
        self.pages = PagePool(limits.pages)
        self.states = PagePool(limits.states)
        self.unpromised = limits.pages
        self.after_system: list[int] = []  # The tokens that follow a chat's system text and tools.


class LocalState(ABC):
    """`final` is always the first position that the model may still have to compute."""

    def __init__(self, pool: LocalPool, text: Text) -> None:
        self._pool = pool
        self._text = text
        self._promised = 0
        self._table: list[int] = []
        self._first = 0  # The table has no pages before this index.
        self._lent: dict[object, int] = {}

    @abstractmethod
    def resume_point(self, least: int, most: int) -> int:
        """The most pages, in (least, most], that `resume` could skip, or else `least`."""

    @property
    @abstractmethod
    def prefix_cache(self) -> PagePool:
        """Where it finds what other requests left."""

    @abstractmethod
    def resumes_from(self, pages: int) -> range:
        """The indices of the pages under whose digests `resume` looks there."""

    @abstractmethod
    def resume(self, pages: int) -> None:
        """Takes up what another request left after this many pages."""

    @abstractmethod
    def farthest(self, final: int) -> int:
        """The end of the longest pass that it should be given."""

    @abstractmethod
    def prepare(self, end: int, final: int | None) -> Local:
        """For a pass of the model, which will make `final` so, or of a drafter made from it."""

    @abstractmethod
    def passed(self, final: int) -> None:
        """Lets go of what no later pass will read."""

    def awaited(self, computed: int) -> int:
        """The page that another request must get past before this one can skip ahead."""
        return computed // PAGE_SIZE

    def expect(self, pages: int) -> None:  # noqa: B027 (only a recurrence cares)
        """Learns that other requests have begun with the same pages."""

    def room(self, most: int) -> int:
        """The longest sequence, up to `most` pages, that `promise` would accept."""
        limits, free = self._pool.limits, self._promised + self._pool.unpromised
        return most if free >= limits.needs(most) else free * bool(limits.window)

    def promise(self, pages: int) -> bool:
        """Sets aside what a sequence of this many pages needs."""
        return self._raise_to(self._pool.limits.needs(pages))

    def lend(self, branch: object, position: int, end: int) -> bool:
        """A page for a branch of a pass that ends at `end`."""
        last = max(len(self._table), -(-max(end, position + 1) // PAGE_SIZE))
        if not self._raise_to(last - self._first + len(self._lent) + 1):
            return False
        self._extend(position + 1)
        self._lent[branch] = self._pool.pages.take()
        return True

    def branch(self, branch: object, position: int) -> Local:
        index = position // PAGE_SIZE
        return self._local([*self._table[:index], self._lent[branch]], self._table[index])

    def follow(self, branch: object, position: int) -> None:
        index = position // PAGE_SIZE
        self._table[index], self._lent[branch] = self._lent[branch], self._table[index]

    def take_back(self, branch: object) -> None:
        self._give_back([self._lent.pop(branch)])

    def trim(self, pages: int) -> None:
        """Gives back all that a sequence of this many pages does not need."""
        self._give_back(self._table[pages:][::-1])
        del self._table[pages:]
        self._first = min(self._first, pages)
        spare = max(0, self._promised - self._pool.limits.needs(pages))
        self._promised -= spare
        self._pool.unpromised += spare

    def _local(self, pages: list[int], fork: int = NONE) -> Local:
        return Local(pages, fork)

    def _raise_to(self, count: int) -> bool:
        more = max(0, count - self._promised)
        if enough := more <= self._pool.unpromised:
            self._promised += more
            self._pool.unpromised -= more
        return enough

    def _extend(self, end: int, first: int = 0) -> None:
        """Takes pages for the positions up to `end`, but none before the index `first`."""
        self._table += [NONE] * (first - len(self._table))
        while len(self._table) * PAGE_SIZE < end:
            self._table.append(self._pool.pages.take())
        held = sum(page != NONE for page in self._table[self._first :]) + len(self._lent)
        assert held <= self._promised, "a request holds more local pages than it was promised"

    def _drop_before(self, index: int) -> None:
        if index > self._first:
            self._give_back(self._table[self._first : index])
            self._table[self._first : index] = [NONE] * (index - self._first)
            self._first = index

    def _give_back(self, pages: list[int]) -> None:
        for page in pages:
            if page != NONE:
                self._pool.pages.release(page)
