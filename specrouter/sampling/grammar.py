"""Holds an answer to a grammar, at tentative positions too."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import RequestError
from specrouter.node import Node
from specrouter.sampling.proposal import Proposal

# llguidance goes over all the text that a grammar forces for every mask, on the engine's thread.
MAX_FORCED_BYTES = 16 << 10


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # The request's field that it came from.
    vocabulary: int
    end_tokens: frozenset[int]
    # Once compiled, two of llguidance's, at the start. The second never meets a draft.
    matchers: list[Any] = field(default_factory=list, compare=False)


class Strained(Exception):
    """The matcher gave up, perhaps on a draft. The answer must go on without drafts."""


def forces_too_much(matcher: Any) -> bool:
    return len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES


class Constraint:
    """A matcher that moves to whichever tokens it is asked about, so no caller rolls it back."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._grammar = grammar
        self._matcher, self._spare = (matcher.deep_copy() for matcher in grammar.matchers)
        self._prompt_length = prompt_length
        self._committed = prompt_length  # The matcher has consumed the answer up to here,
        self._tentative: list[int] = []  # and then these.

    @property
    def takes_drafts(self) -> bool:
        return self._spare is not None

    def allowed(self, tokens: list[int], row: Node) -> NDArray[np.bool_] | None:
        """What may follow the row. None if no answer can reach it, so that it will be unused."""
        path = row.text(tokens, self._committed)
        reached = self._move(path if row.position >= self._committed else [])
        mask = self._matcher.compute_bitmask() if reached else None
        if self._matcher.is_error() or forces_too_much(self._matcher):
            self._give_up()
        if mask is None:
            return None
        bits = np.frombuffer(mask, dtype=np.uint8)
        return np.unpackbits(bits, count=self._grammar.vocabulary, bitorder="little").view(bool)

    def forced(self, tokens: list[int], most: int) -> list[Proposal]:
        """The tokens that must follow these."""
        forced = self._matcher.compute_ff_tokens() if self._move(tokens[self._committed :]) else []
        return [Proposal(token, 1.0) for token in forced[:most]]

    def trim(self, tokens: list[int], draft: list[Proposal]) -> list[Proposal]:
        """The start of the draft that may follow these tokens."""
        if not self._move(tokens[self._committed :]):
            return []
        return draft[: self._matcher.validate_tokens([proposal.token for proposal in draft])]

    def commit(self, tokens: list[int]) -> None:
        """These are final, and no earlier position will be asked about."""
        if self._move(tokens[self._committed :]):
            self._committed, self._tentative = len(tokens), []

    def _give_up(self) -> NoReturn:
        """A matcher never recovers from an error, so the spare takes up the final tokens."""
        if not self.takes_drafts:  # The matcher's own message would repeat the answer.
            param = self._grammar.param
            raise RequestError(f"{param} is too complex to follow; simplify it", param)
        self._matcher, self._spare = self._spare, None
        self._committed, self._tentative = self._prompt_length, []
        raise Strained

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
