"""The target's state, when its prefix cache goes on to the disk."""

import sys
import time
from collections.abc import Iterator
from typing import cast

from specrouter.kv.disk.pages import DiskPagePool
from specrouter.kv.states.local import LocalPool
from specrouter.kv.states.paged import PagedState
from specrouter.kv.text import Text
from specrouter.models.executor import PAGE_SIZE

_PIECE_S = 0.01  # Of reading in one round, for which the other requests wait.
_AHEAD = 8  # Pages that the disk reads while earlier ones are checked and copied.


class DiskState(PagedState):
    """It reads entries into the pages that it has reserved, and then resumes as from memory."""

    def __init__(self, text: Text, pool: DiskPagePool, local: LocalPool | None) -> None:
        super().__init__(text, pool, local)
        self._pool: DiskPagePool
        self._local_pool = cast(DiskPagePool, self._local.prefix_cache if self._local else None)
        self._most = sys.maxsize  # The pages to look for. It looks once, unless it is preempted.
        self._reading: Iterator[None] | None = None
        self._held: list[int] = []  # The window's pages or the state, until it resumes from them.

    def restore(self) -> bool:
        """Reads a piece of what the disk has of the text, and says whether there was any."""
        if not self._reading:
            done = self.computed // PAGE_SIZE
            point, self._most = self._resume_point(done), 0
            if point <= done:
                return False
            self._reading = self._read(done, point)
        deadline = time.monotonic() + _PIECE_S
        for _ in self._reading:
            if time.monotonic() > deadline:
                break
        return True

    def resume(self) -> None:
        if not self._reading:
            super().resume()

    def release(self) -> None:
        self._reading, self._most = None, sys.maxsize
        super().release()
        self._release_held()

    def _resume_point(self, done: int) -> int:
        """The most pages that it could skip, with both the memory's cache and the disk's."""
        digest, point = self._text.digest, done
        while point < min(self._most, self._text.reusable_pages) and self._pool.has(digest(point)):
            point += 1
        while self._local and point > done:
            needed = self._local.resumes_from(point)
            missing = next((i for i in needed if not self._local_pool.has(digest(i))), None)
            if missing is None:
                break
            point = missing
        return point

    def _read(self, done: int, point: int) -> Iterator[None]:
        """Pauses after each page. No pass may run meanwhile: the table holds published pages."""
        self.computed = 0
        if self._local:  # What it was promised has no room for two windows.
            self._local.trim(0)
            self.promise()
        for index in range(point):
            if index + _AHEAD < point:
                self._pool.prefetch(self._text.digest(index + _AHEAD))
            if index < done:
                self._pool.publish(self.table[index], self._text.digest(index))
            if not self._fill(self._pool, self.table, index, index):
                return
            yield
        for index in self._local.resumes_from(point) if self._local else ():
            digest, pool = self._text.digest(index), self._local_pool
            self._held.append(pool.take() if pool.find(digest) is None else pool.share(digest))
            if not self._fill(pool, self._held, -1, index):
                return
            yield
        self._reading = None
        self.resume()
        self._release_held()

    def _fill(self, pool: DiskPagePool, pages: list[int], slot: int, index: int) -> bool:
        """Makes `pages[slot]` the text's page of this index. On a miss it gives back every page,
        and the next round starts again with what precedes that one."""
        digest = self._text.digest(index)
        if pool.find(digest) is not None:
            replaced, pages[slot] = pages[slot], pool.share(digest)
            pool.release(replaced)
        elif not pool.load(pages[slot], digest):
            self.release()
            self._most = index
            return False
        return True

    def _release_held(self) -> None:
        while self._held:
            self._local_pool.release(self._held.pop())
