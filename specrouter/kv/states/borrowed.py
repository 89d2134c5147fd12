"""The state of a drafter that works in the target's KV pages."""

from collections.abc import Sequence

from specrouter.kv.states.paged import PagedState
from specrouter.kv.text import Text
from specrouter.models.executor import Span
from specrouter.node import Node


class BorrowedState:
    """It has only a length. The target computes its rows again, and so brings it along."""

    def __init__(self, text: Text, target: PagedState, writes: bool) -> None:
        """One that never `writes` to the pages may go back over the target's rows."""
        self.computed = target.computed
        self._writes = writes
        self._text = text
        self._target = target

    @property
    def length(self) -> int:
        return len(self._text.tokens)

    def room(self) -> int:
        return self._target.room()

    def reserve(self, length: int) -> None:
        self._target.reserve(length)

    def farthest(self) -> int:
        return len(self._text.tokens)

    def spans(self, end: int, wanted: int, branches: Sequence[Node] = ()) -> list[Span]:
        overlaps = self.computed < self._target.computed
        assert not (self._writes and overlaps), "a drafter would overwrite the target's KV"
        return self._target.spans_from(self.computed, end, wanted, branches)

    def advance(self, end: int) -> None:
        self.computed = end

    def rollback(self, length: int) -> None:
        self.computed = min(self.computed, length)

    def fork(self, branches: Sequence[Node]) -> list[Node]:
        return self._target.fork(branches)

    def follow(self, last: Node) -> bool:
        return False  # It may have copied only some of the target's layers to the branch's page.

    def commit(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def next_page(self) -> bytes | None:
        return None

    def release(self) -> None:
        self.computed = 0
