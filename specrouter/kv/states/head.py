"""The state of a draft head, whose rows also read the target's hidden states."""

from collections.abc import Sequence

from specrouter.kv.states.paged import PagedState
from specrouter.kv.states.state import ModelState
from specrouter.models.executor import PAGE_SIZE, HiddenStates, Span
from specrouter.names import OPENING
from specrouter.node import Node


class HeadState:
    """It adds the hidden states to `rows`, the state of the pages that the head works in."""

    def __init__(
        self, rows: ModelState, target: PagedState, writers: Sequence[ModelState], skipped: int
    ) -> None:
        """`writers` are the models whose passes leave hidden states in the target's pages. `rows`
        leaves out `skipped` tokens after the opening."""
        self._rows = rows
        self._target = target
        self._writers = writers
        self._skipped = skipped

    @property
    def computed(self) -> int:
        return self._rows.computed

    @property
    def length(self) -> int:
        return self._rows.length

    @property
    def known(self) -> int:
        """From this position on, the hidden states are the head's own guesses."""
        return max(writer.computed for writer in self._writers)

    def farthest(self) -> int:
        return max(self.known, self.computed) + 1  # Each guess waits for the one before.

    def spans(self, end: int, wanted: int, branches: Sequence[Node] = ()) -> list[Span]:
        [span] = self._rows.spans(end, wanted)
        table, gap = self._target.table, OPENING // PAGE_SIZE
        pages = table[:gap] + table[gap + self._skipped // PAGE_SIZE :]
        return [span._replace(hidden=HiddenStates(pages, self.known - self._skipped))]

    def fork(self, branches: Sequence[Node]) -> list[Node]:
        return []  # Two branches would keep their guesses in the same slots.

    def follow(self, last: Node) -> bool:
        return False

    def room(self) -> int:
        return self._rows.room()

    def reserve(self, length: int) -> None:
        self._rows.reserve(length)

    def advance(self, end: int) -> None:
        self._rows.advance(end)

    def rollback(self, length: int) -> None:
        self._rows.rollback(length)

    def commit(self) -> None:
        self._rows.commit()

    def resume(self) -> None:
        self._rows.resume()

    def next_page(self) -> bytes | None:
        return self._rows.next_page()

    def release(self) -> None:
        self._rows.release()
