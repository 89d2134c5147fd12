"""The state of a model that has KV pages of its own."""

from collections.abc import Sequence
from itertools import groupby
from typing import cast

from specrouter.kv.pages import PagePool
from specrouter.kv.states.local import LocalPool, LocalState
from specrouter.kv.states.recurrence import Recurrence
from specrouter.kv.states.window import Window
from specrouter.kv.text import Text
from specrouter.models.executor import PAGE_SIZE, Span
from specrouter.node import Node


class PagedState:
    """A page table, and beside it the state of any sliding-window or recurrent layers."""

    def __init__(self, text: Text, pool: PagePool, local: LocalPool | None) -> None:
        self.computed = 0
        self.table: list[int] = []
        self._text = text
        self._pool = pool
        self._published = 0  # Pages at the start of the table.
        self._lent: dict[Node, int] = {}  # A page for each branch, by its root.
        self._local: LocalState | None = None
        if local:
            self._local = (Window if local.limits.window else Recurrence)(local, text)

    @property
    def length(self) -> int:
        return len(self._text.tokens)

    def room(self) -> int:
        pages = len(self.table) + self._pool.available
        return PAGE_SIZE * (self._local.room(pages) if self._local else pages)

    def reserve(self, length: int) -> None:
        pages = -(-length // PAGE_SIZE)
        self.table += (self._pool.take() for _ in range(pages - len(self.table)))
        if self._local:
            self._local.promise(pages)

    def promise(self) -> bool:
        """Sets aside the local pages that the text needs, which `reserve` does too."""
        return not self._local or self._local.promise(self._text.pages)

    def farthest(self) -> int:
        if self._local:
            return self._local.farthest(self._final(self.computed))
        return len(self._text.tokens)

    def spans(self, end: int, wanted: int, branches: Sequence[Node] = ()) -> list[Span]:
        return self.spans_from(self.computed, end, wanted, branches, self._final(end))

    def spans_from(
        self, start: int, end: int, wanted: int, branches: Sequence[Node], final: int | None = None
    ) -> list[Span]:
        """With no `final`, they are for a drafter that borrows the pages."""
        assert start < end <= len(self._text.tokens) and wanted <= end - start
        table, positions = self.table, list(range(start, end))
        slots = [table[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]
        local = self._local.prepare(end, final) if self._local else None
        span = Span(self._text.tokens[start:end], positions, slots, table, wanted, local=local)
        grouped = groupby(branches, lambda node: node.root)
        return [span, *(self._branch_span(root, list(nodes)) for root, nodes in grouped)]

    def advance(self, end: int) -> None:
        self.computed = end
        if self._local:
            self._local.passed(self._final(end))

    def rollback(self, length: int) -> None:
        self.computed = min(self.computed, length)

    def fork(self, branches: Sequence[Node]) -> list[Node]:
        self._take_back()
        for root in [node for node in branches if not node.stem][: self._pool.available]:
            if not self._local or self._local.lend(root, root.position, len(self._text.tokens)):
                self._lent[root] = self._pool.take()
        lent = [node for node in branches if node.root in self._lent]
        fitting = (node for node in lent if len(node.stem) <= node.position % PAGE_SIZE)
        return sorted(fitting, key=lambda node: (node.root, node.position))

    def follow(self, last: Node) -> bool:
        root, index = last.root, last.root.position // PAGE_SIZE
        self._lent[root], self.table[index] = self.table[index], self._lent[root]
        if self._local:
            self._local.follow(root, root.position)
        return True

    def commit(self) -> None:
        self._trim(self._text.pages)
        if self._local:
            self._local.passed(self._final(self.computed))
        if self._text.scope is not None:
            complete = self.computed // PAGE_SIZE
            for index in range(self._published, complete):
                self._pool.publish(self.table[index], self._text.digest(index))
            self._published = complete

    def resume(self) -> None:
        done, local = self.computed // PAGE_SIZE, self._local
        common, point = self._cached(done)
        if point > done and (not local or local.promise(point)):
            replaced, digests = self.table[done:point], map(self._text.digest, range(done, point))
            self.table[done:point] = map(self._pool.share, digests)
            for page in replaced:
                self._pool.release(page)
            if local:
                local.resume(point)
            self.advance(point * PAGE_SIZE)
        if local and common > point:
            local.expect(common)

    def resumable(self) -> tuple[list[int], int]:
        """The pages and the computed length: as they are or, if it has none, as `resume` would
        leave them."""
        if self.table:
            return self.table, self.computed
        digests = map(self._text.digest, range(point := self._cached(0)[1]))
        return cast(list[int], list(map(self._pool.find, digests))), point * PAGE_SIZE

    def next_page(self) -> bytes | None:
        index = self._local.awaited(self.computed) if self._local else self.computed // PAGE_SIZE
        return self._text.digest(index) if index < self._text.reusable_pages else None

    def release(self) -> None:
        self.computed = self._published = 0
        self._trim(0)

    def _branch_span(self, root: Node, nodes: list[Node]) -> Span:
        page, index = self._lent[root], root.position // PAGE_SIZE
        tokens, positions = [n.token for n in nodes], [n.position for n in nodes]
        slots = [page * PAGE_SIZE + position % PAGE_SIZE for position in positions]
        local = self._local.branch(root, root.position) if self._local else None
        pages = [*self.table[:index], page]
        return Span(tokens, positions, slots, pages, len(nodes), self.table[index], local=local)

    def _trim(self, pages: int) -> None:
        """Gives back the branches' pages, and the table's beyond this many."""
        self._take_back()
        # The end first, so that the start of a prefix is the last to be evicted.
        while len(self.table) > pages:
            self._pool.release(self.table.pop())
        if self._local:
            self._local.trim(pages)

    def _take_back(self) -> None:
        while self._lent:
            root, page = self._lent.popitem()
            self._pool.release(page)
            if self._local:
                self._local.take_back(root)

    def _cached(self, done: int) -> tuple[int, int]:
        """Going on from `done` pages: how many the cache has, and after how many of those the
        model can resume."""
        find, digest, common = self._pool.find, self._text.digest, done
        while common < self._text.reusable_pages and find(digest(common)) is not None:
            common += 1
        if self._local and common > done:
            return common, self._local.resume_point(done, common)
        return common, common

    def _final(self, computed: int) -> int:
        """No rollback goes below this: a step that starts again redoes the last committed row."""
        return min(computed, self._text.committed - 1)
