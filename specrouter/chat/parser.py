"""Sorts a chat answer, as it streams, into reasoning, text and calls."""

from typing import Protocol

from specrouter.chat.events import Event, Reasoning, Text
from specrouter.chat.formats.format import ChatFormat, Stage
from specrouter.chat.reader import Reader


class Parser(Protocol):
    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """The last piece comes with the engine's reason for ending."""


class FormatParser:
    """Its result does not depend on how the text is cut into pieces."""

    def __init__(self, form: ChatFormat, reader: Reader, stage: Stage) -> None:
        self._reader = reader
        self._reading = form.read(reader, stage)

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        self._reader.extend(text, finish_reason)
        next(self._reading, None)
        if finish_reason:
            self._reader.end(finish_reason)
        return self._reader.found()


class AnswerFinder:
    """Finds where the thinking, and the markup around it, end. Stop strings count from there."""

    def __init__(self, parser: Parser, opener: str) -> None:
        self._parser = parser
        self._opener = opener or "{"  # Of a call.
        self._undecided = ""

    def split(self, fresh: str, last: bool) -> tuple[str, str | None]:
        """What has turned out to precede the answer, and the answer so far once it has begun."""
        text, self._undecided = self._undecided + fresh, ""
        events = self._parser.feed(fresh, "length" if last else None)
        if all(isinstance(event, Reasoning) for event in events):
            self._undecided = "" if events else text
            return text if events else "", None
        first = next(event for event in events if not isinstance(event, Reasoning))
        start = text.rfind(first.text) if isinstance(first, Text) else text.find(self._opener)
        return (text[:start], text[start:]) if start >= 0 else (text, "")
