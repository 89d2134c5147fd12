"""An answer's tokens as a stream of text, with its stop strings."""

from specrouter.engine.request import Request
from specrouter.models.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # What a decoder gives for part of a UTF-8 character.
_CONTEXT_TOKENS = 4  # A UTF-8 character has at most four bytes, so at most four tokens.


class TextStream:
    """An answer's text, token by token.

    It holds back only half a character, and text that may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._request = request
        self._held = ""
        # A token's text can depend on the one before, so each is decoded after some context.
        self._context = request.prompt[-_CONTEXT_TOKENS:]
        if self._decode(self._context).endswith(_INCOMPLETE):
            self._context = []
        self._pending: list[int] = []  # Tokens since the last one that ended a character,
        self._taken = 0  # and how many of their characters have been taken.

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token releases."""
        fresh = self._take(token)
        if may_stop and self._stop_in(fresh):
            return self._cut(fresh)
        text = self._held + fresh
        keep = next((i for i in range(len(text)) if self._may_begin_stop(text[i:])), len(text))
        self._held = text[keep:]
        return text[:keep]

    def flush(self) -> str:
        """Whatever is still held back when the answer ends."""
        return "" if self.stopped else self._held + self._pending_text()[self._taken :]

    def _take(self, token: int) -> str:
        """The characters that the token completes."""
        if self._request.skip_special_tokens and token in self._tokenizer.special:
            return ""
        self._pending.append(token)
        text, taken = self._pending_text(), self._taken
        if not text.endswith(_INCOMPLETE):
            self._context = self._pending if text else self._context
            self._pending, self._taken = [], 0
            return text[taken:]
        if len(self._pending) < 2 * _CONTEXT_TOKENS:
            self._taken = max(taken, len(text.rstrip(_INCOMPLETE)))
            return text[taken : self._taken]
        # No character is this long, so all but the last are what they will stay.
        self._context, self._pending = [], self._pending[-_CONTEXT_TOKENS:]
        self._taken = len(self._pending_text()) - 1
        return text[taken:-1]

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._request.skip_special_tokens)

    def _may_begin_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._request.stop)

    def _stop_in(self, fresh: str) -> list[tuple[int, int]]:
        """The end and start of each stop string that `fresh` completes."""
        text, held = self._held + fresh, len(self._held)
        found = ((text.find(s, max(0, held - len(s) + 1)), len(s)) for s in self._request.stop)
        return [(start + size, start) for start, size in found if start >= 0]

    def _cut(self, fresh: str) -> str:
        self.stopped = True
        end, start = min(self._stop_in(fresh))
        return (self._held + fresh)[: end if self._request.include_stop_str_in_output else start]
