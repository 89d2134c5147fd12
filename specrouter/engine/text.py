"""An answer's tokens as a stream of text, with its stop strings."""

from collections.abc import Collection, Sequence

from specrouter.engine.request import Request
from specrouter.models.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # What a decoder gives for part of a UTF-8 character.
_CONTEXT_TOKENS = 4  # A UTF-8 character has at most four bytes, so at most four tokens.
_SURROGATES = 0xD800


def with_stand_ins(
    tokenizer: Tokenizer, stops: Sequence[str], skipped: Collection[int]
) -> tuple[tuple[str, ...], dict[int, str]]:
    """Lets a stop string hold a special token that the text leaves out.

    Such a token is given a character that no decoder gives, and the string a second spelling.
    """
    tokens = sorted(skipped, key=lambda token: (-len(tokenizer.added[token]), token))
    stand_ins = {token: chr(_SURROGATES + index) for index, token in enumerate(tokens)}
    others = list(stops)
    for token, character in stand_ins.items():
        others = [stop.replace(tokenizer.added[token], character) for stop in others]
    return tuple(dict.fromkeys([*stops, *others])), stand_ins


class TextStream:
    """An answer's text, token by token.

    It holds back only half a character, and text that may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.stopped = ""  # The stop string, once one has come.
        self._tokenizer = tokenizer
        self._request = request
        self._finder = request.answer_finder() if request.stop and request.answer_finder else None
        self._spelt = {ord(c): tokenizer.added[token] for token, c in request.stand_ins.items()}
        self._hidden = dict.fromkeys(self._spelt)
        self._held = ""
        # A token's text can depend on the one before, so each is decoded after whole characters.
        last = [token for token in request.prompt[-_CONTEXT_TOKENS:] if not self._is_skipped(token)]
        contexts = (last[start:] for start in range(len(last)))
        self._context = next((c for c in contexts if not self._decode(c).endswith(_INCOMPLETE)), [])
        self._pending: list[int] = []  # Tokens since the last one that ended a character,
        self._taken = 0  # and how many of their characters have been taken.

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token releases."""
        return self._release(self._take(token), may_stop, last=False)

    def flush(self) -> str:
        """Whatever is still held back when the answer ends."""
        if self.stopped:
            return ""
        return self._release(self._pending_text()[self._taken :], bool(self._finder), last=True)

    def _release(self, fresh: str, may_stop: bool, last: bool) -> str:
        before = ""
        if self._finder:
            before, answer = self._finder.split(fresh, last)
            fresh, self._finder = answer or "", self._finder if answer is None else None
        text, keep = self._held + fresh, None
        if may_stop and (found := self._stop_in(fresh)):
            end, keep = min(found)
            self.stopped = text[keep:end].translate(self._spelt)
        elif not last:
            keep = next((i for i in range(len(text)) if self._may_begin_stop(text[i:])), len(text))
            self._held = text[keep:]
        stop = self.stopped if self._request.include_stop_str_in_output else ""
        return (before + text[:keep]).translate(self._hidden) + stop

    def _is_skipped(self, token: int) -> bool:
        special = token in self._tokenizer.special and token not in self._request.shown_tokens
        return special and self._request.skip_special_tokens

    def _take(self, token: int) -> str:
        """The characters that the token completes."""
        if self._is_skipped(token):
            return self._request.stand_ins.get(token, "")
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
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _may_begin_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._request.stop)

    def _stop_in(self, fresh: str) -> list[tuple[int, int]]:
        """The end and start of each stop string that `fresh` completes."""
        text, held = self._held + fresh, len(self._held)
        found = ((text.find(s, max(0, held - len(s) + 1)), len(s)) for s in self._request.stop)
        return [(start + size, start) for start, size in found if start >= 0]
