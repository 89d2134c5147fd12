"""The state of a drafter that reads a text of its own: an excerpt of the request's, or the same in
another tokenizer's tokens, or both."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specrouter.kv.states.paged import PagedState
from specrouter.kv.text import Text
from specrouter.models.bridge import Bridge
from specrouter.models.executor import Span
from specrouter.names import OPENING
from specrouter.node import Node


class Reader(NamedTuple):
    """What a drafter reads with."""

    open_pages: Callable[[Text], PagedState]
    context: int
    bridge: Bridge | None  # If it has another tokenizer.
    skipped: int  # The tokens that it leaves out after the opening. They are whole pages.


class OwnTextState:
    """A position counts the request's tokens, and a place counts the drafter's.

    The two prompts are lined up at their ends, so the drafter's text may start at any position,
    even a negative one. After the prompt, each of the request's tokens has one or more places.
    """

    def __init__(self, request: Text, prompt_length: int, reader: Reader) -> None:
        self._request = request
        self._bridge, self._context, self._skipped = reader.bridge, reader.context, reader.skipped
        self._start = max(prompt_length, reader.skipped and OPENING + reader.skipped)
        prompt = request.tokens[: self._start]
        del prompt[OPENING : OPENING + reader.skipped]
        self._text = Text(
            self._bridge.prompt(tuple(prompt)) if self._bridge else prompt, request.scope
        )
        self._places = [len(self._text.tokens)]  # Of each position from `_start` on.
        self._reserved = 0  # The pages have at least one place for each position before this.
        self._paged = reader.open_pages(self._text)
        self._spell()

    @property
    def computed(self) -> int:
        return self._position(self._paged.computed)

    @property
    def length(self) -> int:
        self._spell()
        return len(self._text.tokens)

    def room(self) -> int:
        self._spell()
        return len(self._request.tokens) + self._spare_places()

    def reserve(self, length: int) -> None:
        self._spell()
        self._paged.reserve(len(self._text.tokens) + length - len(self._request.tokens))
        self._reserved = length

    def farthest(self) -> int:
        self._spell()
        return self._position(self._paged.farthest())

    def spans(self, end: int, wanted: int, branches: Sequence[Node] = ()) -> list[Span]:
        self._spell()
        ends = [self._place(position) for position in range(end - wanted + 1, end + 1)]
        picked = [place - ends[0] for place in ends]
        rows, moved = picked[-1] + 1 if picked else 0, list(map(self._moved, branches))
        span, *others = self._paged.spans(self._place(end), rows, moved)
        return [span._replace(picked=picked, text=self._text.latest), *others]

    def advance(self, end: int) -> None:
        self._paged.advance(self._place(end))

    def rollback(self, length: int) -> None:
        kept = max(length, self._request.committed)
        del self._places[kept - self._start + 1 :]
        del self._text.tokens[self._places[-1] :]
        self._paged.rollback(self._places[-1] - (kept - length))

    def fork(self, branches: Sequence[Node]) -> list[Node]:
        if self._bridge:
            return []  # A branch's pieces might not fit its page.
        self._spell()
        nodes = {self._moved(node): node for node in branches}
        return [nodes[node] for node in self._paged.fork(list(nodes))]

    def follow(self, last: Node) -> bool:
        self._spell()
        return self._paged.follow(self._moved(last))

    def commit(self) -> None:
        self._reserved = 0
        self._spell()
        self._paged.commit()

    def resume(self) -> None:
        self._paged.resume()

    def next_page(self) -> bytes | None:
        return self._paged.next_page()

    def release(self) -> None:
        self._paged.release()

    def _spell(self) -> None:
        """Takes up the tokens that the request has gained."""
        tokens = self._text.tokens
        for position in range(self._start + len(self._places) - 1, len(self._request.tokens)):
            token, later = self._request.tokens[position], self._reserved - position - 1
            pieces = self._bridge.pieces(token) if self._bridge else [token]
            if len(pieces) > 1 and later >= 0:
                # Short of pages, it reads only the token's end. A worse draft is no failure.
                pieces = pieces[later - self._spare_places() :]
                self._paged.reserve(len(tokens) + len(pieces) + later)
            tokens += pieces
            self._places.append(len(tokens))
        self._text.committed = self._place(self._request.committed)

    def _moved(self, node: Node) -> Node:
        return node._replace(position=node.position - self._skipped)

    def _spare_places(self) -> int:
        return min(self._paged.room(), self._context) - len(self._text.tokens)

    def _place(self, position: int) -> int:
        past = position - self._start
        return self._places[past] if past >= 0 else self._places[0] + past

    def _position(self, place: int) -> int:
        """The last one that does not lie beyond this place."""
        if place < self._places[0]:
            return self._start + place - self._places[0]
        return self._start + bisect_right(self._places, place) - 1
