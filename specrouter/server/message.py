"""Sorts a chat answer, as it streams, into reasoning, content and tool calls."""

import json
import re
import secrets
from collections.abc import Collection, Generator
from contextlib import suppress
from typing import Any

from specrouter.server.tools import Dialect

_THINK, _END_THINK = "<think>", "</think>"
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_BETWEEN_CALLS = " \t\r\n[],;"

# Each part of the parser is a generator that is sent one character at a time, and "" at the end.
_Reading = Generator[None, str, Any]


class MessageParser:
    """Its result does not depend on how the text is cut into pieces."""

    def __init__(
        self, dialect: Dialect, names: Collection[str], several: bool, thinking: bool
    ) -> None:
        self.calls = 0
        self._dialect = dialect
        self._names = names
        self._several = several
        self._delta: dict[str, Any] = {}
        self._unread: list[str] = []  # Characters given back, the next one last.
        self._reader = self._read(thinking)
        next(self._reader)

    def feed(self, text: str, last: bool) -> dict[str, Any]:
        """The fields of a chunk's `delta`."""
        with suppress(StopIteration):
            for character in text:
                self._reader.send(character)
            while last:
                self._reader.send("")
        delta, self._delta = self._delta, {}
        return delta

    def _read(self, thinking: bool) -> _Reading:
        if thinking or (yield from self._take(_THINK)):
            yield from self._skip("\n")
            yield from self._pass_on("reasoning_content", _END_THINK)
            yield from self._skip("\n")
        opener = self._dialect.opener if self._names else ""
        if self._names and not opener:
            yield from self._calls("")
        while (yield from self._pass_on("content", opener)):
            yield from self._calls(opener)

    def _calls(self, opener: str) -> _Reading:
        """Reads calls up to the closer. What turns out to be none is content after all."""
        pending = opener
        while True:
            pending += yield from self._skip(_BETWEEN_CALLS)
            if not (yield from self._take("{")):
                break
            if text := (yield from self._call()):
                self._add("content", pending + text)
                return
            pending = opener = ""
        if opener or not self.calls:
            self._add("content", pending)
        else:
            yield from self._take(self._dialect.closer)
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
        call = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        self._delta.setdefault("tool_calls", []).append(
            call | {"function": {"name": name, "arguments": ""}}
        )
        self.calls += 1
        return True

    def _add_arguments(self, text: str) -> None:
        continued = [{"index": self.calls - 1, "function": {"arguments": ""}}]
        self._delta.setdefault("tool_calls", continued)[-1]["function"]["arguments"] += text

    def _add(self, field: str, text: str) -> None:
        self._delta[field] = self._delta.get(field, "") + text

    def _pass_on(self, field: str, marker: str) -> _Reading:
        """Adds text to a field up to the marker, and says whether one came."""
        while not (marker and (yield from self._take(marker))):
            if not (character := (yield from self._next())):
                return False
            self._add(field, character)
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


def message_of(delta: dict[str, Any]) -> dict[str, Any]:
    """A whole answer's delta, as a message."""
    for call in delta.get("tool_calls", ()):
        del call["index"]
    return delta | ({"content": None} if "tool_calls" in delta and not delta["content"] else {})
