"""Calls written as {"name": …, "arguments": …}, each between its own markers or all in a list."""

import json
from dataclasses import dataclass
from typing import Any

from specrouter.chat.cursor import SPACE, Reading, discard
from specrouter.chat.formats.format import WritableFormat
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark, quoted

AROUND_CALLS = SPACE + "[],;"


@dataclass(frozen=True, kw_only=True)
class JsonCalls(WritableFormat):
    listed: bool = False
    key: str = "arguments"
    padding: str = ""  # Inside the markers of a call that is not listed.

    def written(self, calls: list[dict[str, Any]], text: str = "") -> str:
        functions = [call["function"] for call in calls]
        objects = [{"name": each["name"], self.key: each["arguments"]} for each in functions]
        texts = (json.dumps(x, ensure_ascii=False) for x in ([objects] if self.listed else objects))
        before, after = self.opener + self.padding, self.padding + self.closer
        gap = self.padding if text else ""
        return text + gap + self.between.join(before + each + after for each in texts)

    def read_calls(self, reader: Reader) -> Reading[bool]:
        called = False
        while True:
            start = reader.at
            yield from reader.skip(AROUND_CALLS)
            if (yield from reader.peek()) != "{":
                yield from reader.take(self.closer if called else "")
                return called
            if not (yield from _read_call(reader)):
                reader.say(reader.since(start) if called else "")
                return called
            called = True

    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        head = f'{self.padding}{{"name": {quoted(name)}, "{self.key}": '
        tail = "}" if self.listed else "}" + self.padding + self.closer
        return f"{quoted(head)} {lark.json(parameters)} {lark.text(tail)}"

    def list_in_lark(self, lark: Lark, call: str, several: bool) -> str:
        if not self.listed:
            return super().list_in_lark(lark, call, several)
        more = f' (", " {call})*' if several else ""
        return f'"[" {call}{more} {lark.text("]" + self.closer)}'


def _read_call(reader: Reader) -> Reading[bool]:
    """Reads an object. Its arguments stream if its fields are in the usual order."""
    start = reader.at
    if (yield from reader.take_spaced("{", '"name"', ":", '"')):
        name = yield from reader.name()
        for key in ('"arguments"', '"parameters"'):
            if (yield from reader.take_spaced('"', ",", key, ":", "{")) and reader.begin(name):
                reader.argue("{")
                yield from reader.pass_json(reader.argue, depth=1)
                yield from reader.pass_json(discard, depth=1)
                return True
    reader.at = start
    yield from reader.pass_json(discard)
    try:
        call = json.loads(reader.since(start))
    except (ValueError, RecursionError):
        return False
    return reader.call(call.get("name"), call.get("arguments", call.get("parameters")))
