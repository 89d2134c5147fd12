"""Holds an answer to a grammar, at tentative positions too."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import EngineError
from specrouter.kv.sequence import Branch
from specrouter.speculation.proposal import Proposal


@dataclass(frozen=True)
class Grammar:
    matcher: Any  # llguidance's, at the start. It is only ever copied.
    vocabulary: int
    end_tokens: frozenset[int]


class Constraint:
    """A matcher that moves to whichever tokens it is asked about, so no caller rolls it back."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._settled = prompt_length  # The matcher has consumed the answer up to here,
        self._tentative: list[int] = []  # and then these.

    def allowed(self, tokens: list[int], row: Branch) -> NDArray[np.bool_] | None:
        """What may follow the row. None if no answer can reach it, so that it will be unused."""
        path = [*tokens[self._settled : row.position], row.token]
        reached = self._move(path if row.position >= self._settled else [])
        mask = self._matcher.compute_bitmask() if reached else None
        if self._matcher.is_error():  # Its own message would repeat the answer.
            raise EngineError("the grammar is too complex to follow; simplify it")
        if mask is None:
            return None
        bits = np.frombuffer(mask, dtype=np.uint8)
        return np.unpackbits(bits, count=self._grammar.vocabulary, bitorder="little").view(bool)

    def forced(self, tokens: list[int], most: int) -> list[Proposal]:
        """The tokens that must follow these."""
        forced = self._matcher.compute_ff_tokens() if self._move(tokens[self._settled :]) else []
        return [Proposal(token, 1.0) for token in forced[:most]]

    def trim(self, tokens: list[int], draft: list[Proposal]) -> list[Proposal]:
        """The start of the draft that may follow these tokens."""
        if not self._move(tokens[self._settled :]):
            return []
        return draft[: self._matcher.validate_tokens([proposal.token for proposal in draft])]

    def settle(self, tokens: list[int]) -> None:
        """These are final, and no earlier position will be asked about."""
        if self._move(tokens[self._settled :]):
            self._settled, self._tentative = len(tokens), []

    def _move(self, path: list[int]) -> bool:
        """Goes as far along the path as the grammar allows. True if that is all of it."""
        pairs = enumerate(zip(path, self._tentative, strict=False))
        common = next((i for i, (a, b) in pairs if a != b), min(len(path), len(self._tentative)))
        if common < len(self._tentative):
            self._matcher.rollback(len(self._tentative) - common)
            del self._tentative[common:]
        for token in path[common:]:
            if token in self._grammar.end_tokens or not self._matcher.try_consume_tokens([token]):
                break
            self._tentative.append(token)
        return len(self._tentative) == len(path)
