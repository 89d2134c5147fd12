"""A node of a request's token tree."""

from typing import NamedTuple


class Node(NamedTuple):
    """A token at a position: in the request's token list, or on a branch that leaves it."""

    position: int
    token: int
    stem: tuple[int, ...] = ()  # The tokens just before it, if those are not the list's.

    @property
    def root(self) -> "Node":
        """The first node of its branch."""
        return Node(self.position - len(self.stem), self.stem[0]) if self.stem else self

    def then(self, token: int) -> "Node":
        return Node(self.position + 1, token, (*self.stem, self.token))

    def text(self, tokens: list[int], start: int = 0) -> list[int]:
        """The tokens from `start` up to and with this one."""
        return [*tokens[start : self.position - len(self.stem)], *self.stem, self.token]
