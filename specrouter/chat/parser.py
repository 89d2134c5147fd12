"""Sorts a chat answer, as it streams, into reasoning, text and calls."""

import json
import re
from collections.abc import Collection, Generator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specrouter.chat import reasoning
from specrouter.chat.events import Arguments, End, Event, Reasoning, Text, ToolUse
from specrouter.chat.formats.format import ChatFormat

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_BETWEEN_CALLS = " \t\r\n[],;"

# Each part of the parser is a generator that is sent one character at a time, and "" at the end.
_Reading = Generator[None, str, Any]


class Parser:
    """Its result does not depend on how the text is cut into pieces."""

    def __init__(
        self, form: ChatFormat, names: Collection[str], several: bool, thinking: bool
    ) -> None:
        self.calls = 0
        self._format = form
        self._names = names
        self._several = several
        self._events: list[Event] = []
        self._unread: list[str] = []  # Characters given back, the next one last.
        self._reader = self._read(thinking)
        next(self._reader)

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """The last piece comes with the engine's reason for ending."""
        with suppress(StopIteration):
            for character in text:
                self._reader.send(character)
            while finish_reason:
                self._reader.send("")
        if finish_reason:
            called = self.calls and finish_reason == "stop"
            self._events.append(End("calls" if called else finish_reason))
        events, self._events = self._events, []
        return events

    def _read(self, thinking: bool) -> _Reading:
        if thinking or (yield from self._take(reasoning.OPENER)):
            yield from self._skip("\n")
            yield from self._pass_on(Reasoning, reasoning.CLOSER)
            yield from self._skip("\n")
        opener = self._format.opener if self._names else ""
        if self._names and not opener:
            yield from self._calls("")
        while (yield from self._pass_on(Text, opener)):
            yield from self._calls(opener)

    def _calls(self, opener: str) -> _Reading:
        """Reads calls up to the closer. What turns out to be none is text after all."""
        pending = opener
        while True:
            pending += yield from self._skip(_BETWEEN_CALLS)
            if not (yield from self._take("{")):
                break
            if text := (yield from self._call()):
                self._add(Text(pending + text))
                return
            pending = opener = ""
        if opener or not self.calls:
            self._add(Text(pending))
        else:
            yield from self._take(self._format.closer)
            yield from self._skip(" \n")

    def _call(self) -> _Reading:
        """Reads an object after its brace. Returns its text if it is not a call."""
        text, depth, quoted, escaped = ["{"], 1, False, False
        streaming = named = False
        while depth and (character := (yield from self._next())):
            text.append(character)
            opens = not quoted and character in "{["
            depth += opens - (not quoted and character in "}]")
            quoted ^= character == '"' and not escaped
            escaped = character == "\\" and not escaped
            if opens and depth == 2 and not named and len(text) < 256:
                head = _HEAD.fullmatch("".join(text))
                if head and head[1] in self._names:
                    named, streaming = True, self._begin(head[1])
            if streaming:
                self._add_arguments(character)
                streaming = depth > 1
        return "" if named or self._whole("".join(text)) else "".join(text)

    def _whole(self, text: str) -> bool:
        """A call whose fields are not in the usual order cannot be streamed."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        if not isinstance(call.get("name"), str) or call["name"] not in self._names:
            return False
        arguments = call.get("arguments", call.get("parameters", {}))
        if self._begin(call["name"]):
            self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
        return True

    def _begin(self, name: str) -> bool:
        if self.calls and not self._several:
            return False
        self._events.append(ToolUse(self.calls, name))
        self.calls += 1
        return True

    def _add_arguments(self, text: str) -> None:
        self._add(Arguments(self.calls - 1, text))

    def _add(self, event: Text | Reasoning | Arguments) -> None:
        """Neighbours of one kind are joined."""
        last = self._events[-1] if self._events else None
        if isinstance(last, type(event)):
            self._events[-1] = replace(event, text=last.text + event.text)
        elif event.text:
            self._events.append(event)

    def _pass_on(self, kind: type[Text | Reasoning], marker: str) -> _Reading:
        """Passes text on up to the marker, and says whether one came."""
        while not (marker and (yield from self._take(marker))):
            if not (character := (yield from self._next())):
                return False
            self._add(kind(character))
        return True

    def _take(self, marker: str) -> _Reading:
        """Reads the marker if it comes next, and otherwise nothing."""
        for place, expected in enumerate(marker):
            if (character := (yield from self._next())) != expected:
                self._unread += reversed(marker[:place] + character)
                return False
        return True

    def _skip(self, characters: str) -> _Reading:
        skipped = ""
        while (character := (yield from self._next())) and character in characters:
            skipped += character
        self._unread += character
        return skipped

    def _next(self) -> _Reading:
        return self._unread.pop() if self._unread else (yield)
