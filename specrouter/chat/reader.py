"""What a format reads an answer with, and tells what it has found."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from specrouter.chat.cursor import Cursor, Reading
from specrouter.chat.events import Arguments, End, Event, Reasoning, Text, ToolUse, append
from specrouter.sampling.json_schema import Schema


class Reader(Cursor):
    def __init__(self, functions: Mapping[str, Schema], several: bool) -> None:
        """`functions` are those that may be called, with their parameters."""
        super().__init__()
        self.functions = functions
        self._several = several
        self._calls = 0
        self._events: list[Event] = []
        self._in_call = False  # Whether the call that is being read is one to report.
        self._rehearsing = False

    def found(self) -> list[Event]:
        """The events since it was last asked."""
        events, self._events = self._events, []
        return events

    def say(self, text: str) -> None:
        self._add(Text(text))

    def think(self, text: str) -> None:
        self._add(Reasoning(text))

    def name(self) -> Reading[str]:
        return self.span(lambda character: character.isalnum() or character in "_.:-")

    def begin(self, name: object) -> bool:
        """Begins a call, if that is a function's name. Calls beyond those allowed are dropped."""
        if not isinstance(name, str) or name not in self.functions:
            return False
        self._in_call = not self._rehearsing and (self._several or not self._calls)
        if self._in_call:
            self._events.append(ToolUse(self._calls, name))
            self._calls += 1
        return True

    def argue(self, text: str) -> None:
        """More of the call's JSON."""
        if self._in_call:
            self._add(Arguments(self._calls - 1, text))

    def argue_string(self, text: str) -> None:
        """More of a string in the call's JSON."""
        self.argue(json.dumps(text, ensure_ascii=False)[1:-1])

    def call(self, name: object, arguments: object) -> bool:
        """A whole call at once."""
        if known := self.begin(name):
            written = json.dumps(arguments or {}, ensure_ascii=False)
            self.argue(arguments if arguments and isinstance(arguments, str) else written)
        return known

    def end(self, reason: str) -> None:
        self._events.append(End("calls" if self._calls and reason == "stop" else reason))

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Within it, nothing is reported."""
        self._rehearsing = True
        yield
        self._rehearsing = False

    def _add(self, event: Text | Reasoning | Arguments) -> None:
        if event.text and not self._rehearsing:
            append(self._events, event)
