"""A place in a text that is still arriving."""

import string
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A generator that yields whenever it needs more of the text. So what it makes of a text does not
# depend on how that is cut into pieces.
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = string.whitespace


class Cursor:
    def __init__(self) -> None:
        self.at = 0  # Lowering it gives characters back.
        self.finish_reason: str | None = None  # Once there is no more to come.
        self._characters: list[str] = []

    def extend(self, text: str, finish_reason: str | None) -> None:
        self._characters += text
        self.finish_reason = finish_reason

    def since(self, start: int) -> str:
        return "".join(self._characters[start : self.at])

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self._characters):
            if self.finish_reason:
                return ""
            yield
        return self._characters[self.at]

    def next(self) -> Reading[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def take(self, *markers: str) -> Reading[bool]:
        """Reads the first of the markers that comes next, and otherwise nothing."""
        start = self.at
        for marker in markers:
            for expected in marker:
                if (yield from self.next()) != expected:
                    self.at = start
                    break
            else:
                return True
        return False

    def take_spaced(self, *pieces: str) -> Reading[bool]:
        """Reads all the pieces, whatever white space precedes each, and otherwise nothing."""
        start = self.at
        for piece in pieces:
            yield from self.skip(SPACE)
            if not (yield from self.take(piece)):
                self.at = start
                return False
        return True

    def sees(self, *markers: str) -> Reading[bool]:
        start = self.at
        found = yield from self.take(*markers)
        self.at = start
        return found

    def span(self, belongs: Callable[[str], bool]) -> Reading[str]:
        start = self.at
        while (character := (yield from self.peek())) and belongs(character):
            self.at += 1
        return self.since(start)

    def skip(self, characters: str) -> Reading[str]:
        return self.span(characters.__contains__)

    def pass_on(self, emit: Emit, *markers: str, padding: str = "") -> Reading[bool]:
        """Passes text on as it comes. True if it stops before a marker, or the padding of one."""
        halts = {*padding, *(marker[0] for marker in markers)}
        while True:
            start = self.at
            while self.at < len(self._characters) and self._characters[self.at] not in halts:
                self.at += 1
            emit(self.since(start))
            start = self.at
            yield from self.skip(padding)
            if (yield from self.sees(*markers)):
                self.at = start
                return True
            ended = not (yield from self.next())
            emit(self.since(start))
            if ended:
                return False

    def gather(self, *markers: str) -> Reading[str]:
        """The text before a marker, or before the end."""
        start = self.at
        yield from self.pass_on(discard, *markers)
        return self.since(start)

    def pass_json(self, emit: Emit, depth: int = 0) -> Reading[None]:
        """Passes on one object, array or string, or the rest of one that is `depth` deep."""
        quoted = escaped = False
        while character := (yield from self.next()):
            emit(character)
            depth += 0 if quoted else (character in "{[") - (character in "}]")
            quoted ^= character == '"' and not escaped
            escaped = character == "\\" and not escaped
            if depth <= 0 and not quoted:
                return


def discard(_: str) -> None:
    """An `Emit` for text that is not wanted."""
