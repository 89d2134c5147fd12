"""The pages of sliding-window layers. Those that fall behind the window join the prefix cache."""

from specrouter.kv.pages import PagePool
from specrouter.kv.states.local import NONE, LocalState
from specrouter.models.executor import PAGE_SIZE, Local
from specrouter.models.local_limits import STRIDE


class Window(LocalState):
    _published = 0  # Pages at the start of the table.

    def resume_point(self, least: int, most: int) -> int:
        point = most
        for index in reversed(range(most)):
            if point <= least or index < self._oldest(point * PAGE_SIZE):
                break
            if self._pool.pages.find(self._text.digest(index)) is None:
                point = index
        return max(least, point)

    @property
    def prefix_cache(self) -> PagePool:
        return self._pool.pages

    def resumes_from(self, pages: int) -> range:
        return range(self._oldest(pages * PAGE_SIZE), pages)

    def resume(self, pages: int) -> None:
        self._give_back(self._table[self._first :])
        self._first, self._published = self._oldest(pages * PAGE_SIZE), pages
        self._table = [NONE] * self._first
        self._table += (
            self._pool.pages.share(self._text.digest(i)) for i in range(self._first, pages)
        )

    def farthest(self, final: int) -> int:
        return final + STRIDE

    def prepare(self, end: int, final: int | None) -> Local:
        self._extend(end)
        return Local(self._table)

    def passed(self, final: int) -> None:
        if self._text.scope is not None:
            for index in range(self._published, final // PAGE_SIZE):
                self._pool.pages.publish(self._table[index], self._text.digest(index))
            self._published = final // PAGE_SIZE
        self._drop_before(self._oldest(final))

    def trim(self, pages: int) -> None:
        super().trim(pages)
        self._published = min(self._published, pages)

    def _oldest(self, position: int) -> int:
        """The first page that this position sees."""
        return max(0, position + 1 - self._pool.limits.window) // PAGE_SIZE
