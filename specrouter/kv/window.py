"""The pages of sliding-window layers. Those that fall behind the window join the prefix cache."""

from specrouter.kv.near import NONE, NearState
from specrouter.models.bound import STRIDE
from specrouter.models.executor import PAGE_SIZE, Near


class Window(NearState):
    _published = 0  # Pages at the start of the table.

    def resume_point(self, least: int, most: int) -> int:
        assert self._digest
        point = most
        for index in reversed(range(most)):
            if point <= least or index < self._oldest(point * PAGE_SIZE):
                break
            if self._pool.pages.find(self._digest(index)) is None:
                point = index
        return max(least, point)

    def resume(self, pages: int) -> None:
        assert self._digest
        self._give_back(self._table[self._first :])
        self._first, self._published = self._oldest(pages * PAGE_SIZE), pages
        self._table = [NONE] * self._first
        self._table += (self._pool.pages.share(self._digest(i)) for i in range(self._first, pages))

    def farthest(self, final: int) -> int:
        return final + STRIDE

    def prepare(self, end: int, final: int | None) -> Near:
        self._extend(end)
        return Near(self._table)

    def passed(self, final: int) -> None:
        if self._digest:
            for index in range(self._published, final // PAGE_SIZE):
                self._pool.pages.publish(self._table[index], self._digest(index))
            self._published = final // PAGE_SIZE
        self._drop_before(self._oldest(final))

    def trim(self, pages: int) -> None:
        super().trim(pages)
        self._published = min(self._published, pages)

    def _oldest(self, position: int) -> int:
        """The first page that this position sees."""
        return max(0, position + 1 - self._pool.bound.window) // PAGE_SIZE
