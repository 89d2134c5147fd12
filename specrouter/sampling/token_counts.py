"""Which tokens a text holds, and how often, kept up as the text grows."""

from array import array
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from specrouter.node import Node


class TokenCounts:
    """Counts a request's tokens from `start` on, or only the `latest` of them if that is not −1.

    It reads a committed token when it first counts, and once more if it stops counting.
    """

    def __init__(self, start: int, committed: int, latest: int = -1) -> None:
        self._committed = committed
        self._latest = latest
        self._counted = range(start, start)  # Positions.
        self._places: dict[int, int] = {}  # Of each token, in the two arrays.
        self._tokens, self._counts = array("q"), array("q")

    def commit(self, length: int) -> None:
        """No row before the last of this many tokens will be asked about."""
        self._committed = length

    def at(self, tokens: list[int], row: Node) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The distinct tokens up to and with the row's, and the count of each."""
        if (counted := self._counted.stop) < self._committed:
            first = self._first(self._committed)
            changes = self._changes(tokens, tokens[counted : self._committed], first)
            self._places |= self._apply(changes, self._tokens, self._counts)
            self._counted = range(first, self._committed)
        distinct, counts = self._tokens[:], self._counts[:]
        if row.position >= (counted := self._counted.stop):
            first = self._first(row.position + 1)
            self._apply(self._changes(tokens, row.text(tokens, counted), first), distinct, counts)
        present = np.asarray(counts) > 0 if self._latest >= 0 else slice(None)
        return np.asarray(distinct)[present], np.asarray(counts)[present]

    def _first(self, length: int) -> int:
        """The first position that counts in a text of this length."""
        return max(self._counted.start, length - self._latest if self._latest >= 0 else 0)

    def _changes(self, tokens: list[int], more: list[int], first: int) -> Counter[int]:
        """To the counts, if `more` follow the counted tokens and those before `first` leave."""
        counted = self._counted
        changes = Counter(more[max(0, first - counted.stop) :])
        changes.subtract(tokens[counted.start : min(first, counted.stop)])
        return changes

    def _apply(
        self, changes: Counter[int], distinct: "array[int]", counts: "array[int]"
    ) -> dict[int, int]:
        """Returns the places of the tokens that are new."""
        places = {}
        for token, change in changes.items():
            if token in self._places:
                counts[self._places[token]] += change
            else:
                places[token] = len(distinct)
                distinct.append(token)
                counts.append(change)
        return places
