"""What a transcript asks of each model's state."""

from collections.abc import Sequence
from typing import Protocol

from specrouter.models.executor import Span
from specrouter.node import Node


class ModelState(Protocol):
    """Every position and length here is the request's, whatever text the model itself reads."""

    @property
    def computed(self) -> int:
        """The model's keys and values are valid for positions [0, computed)."""

    @property
    def length(self) -> int:
        """The number of tokens in the text that the model itself reads."""

    def room(self) -> int:
        """The greatest length that `reserve` could take pages for."""

    def reserve(self, length: int) -> None:
        """Takes the pages for this many positions. There must be room."""

    def farthest(self) -> int:
        """Where the next pass should end, at the latest."""

    def spans(self, end: int, wanted: int, branches: Sequence[Node] = ()) -> list[Span]:
        """The rows that bring the model up to `end`, and then those of each forked branch."""

    def advance(self, end: int) -> None:
        """Records that a pass has computed those rows."""

    def rollback(self, length: int) -> None:
        """Forgets the positions from `length` on. Their slots are simply written again later."""

    def fork(self, branches: Sequence[Node]) -> list[Node]:
        """Lends a page to each branch while there are any, until the next fork or commit.

        Returns the nodes that fit those pages, branch by branch.
        """

    def follow(self, last: Node) -> bool:
        """The text has taken this branch. Returns whether the branch's rows are now the model's."""

    def commit(self) -> None:
        """Offers the complete pages to the prefix cache, and gives back the spare ones."""

    def resume(self) -> None:
        """Skips ahead over pages that the prefix cache has."""

    def next_page(self) -> bytes | None:
        """The digest of the next page that `resume` could take over, once another computes it."""

    def release(self) -> None:
        """Gives back every page, and forgets every position."""
