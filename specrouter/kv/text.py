"""A list of tokens that grows at its end, and the names of its pages in the prefix cache."""

import hashlib
from array import array
from collections.abc import Iterable

from specrouter.models.executor import PAGE_SIZE

_LATEST = 2048  # Tokens further back seldom come again, and each one takes time in every pass.


class Text:
    """`tokens[:committed]` is final and the rest is tentative.

    Only texts with the same `scope` share cached prefixes, and one with no scope shares none.
    """

    def __init__(self, tokens: Iterable[int], scope: str | None) -> None:
        self.tokens = list(tokens)
        self.committed = len(self.tokens)
        self.scope = scope
        self._digests: list[bytes] = []

    @property
    def latest(self) -> list[int]:
        """The tokens that a drafter scores besides the frequent ones."""
        return self.tokens[-_LATEST:]

    @property
    def pages(self) -> int:
        """How many pages hold every token."""
        return -(-len(self.tokens) // PAGE_SIZE)

    @property
    def reusable_pages(self) -> int:
        """How many may come from the cache. The last token is always computed, for its logits."""
        return 0 if self.scope is None else (self.committed - 1) // PAGE_SIZE

    def digest(self, index: int) -> bytes:
        """Names a page by its scope and by every token up to its end."""
        while (done := len(self._digests)) <= index:
            before = (
                self._digests[-1] if done else hashlib.sha256(repr(self.scope).encode()).digest()
            )
            page = array("q", self.tokens[done * PAGE_SIZE : (done + 1) * PAGE_SIZE])
            self._digests.append(hashlib.sha256(before + page.tobytes()).digest())
        return self._digests[index]
