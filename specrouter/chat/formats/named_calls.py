"""Calls that are a name within fixed markup, and then the arguments as JSON."""

import json
import re
from dataclasses import dataclass, fields
from typing import Any

from specrouter.chat.cursor import SPACE, Reading
from specrouter.chat.formats.format import WritableFormat
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark

ID = "{id}"  # In the markup around a name, it stands for the call's id or number.
_PIECE = re.compile(r"\{id\}|[\[\]{},]|\S[^\s<\[\]{},]*")
_TAG = re.compile(r"<[^<>\s]+>?")


@dataclass(frozen=True, kw_only=True)
class NamedCalls(WritableFormat):
    """Its fields are as the template writes them. In reading, white space between tags is free."""

    before_name: str = ""
    after_name: str = ""
    after_call: str = ""
    # If one opener and closer hold all the calls: what precedes the first, and follows the last.
    around_calls: tuple[str, str] | None = None

    def call_markers(self) -> tuple[str, ...]:
        markup = (f.name for f in fields(self) if f.name.startswith(("before_", "after_")))
        tags = (tag for name in markup for tag in _TAG.findall(getattr(self, name)))
        return (*super().call_markers(), *tags)

    def written(self, calls: list[dict[str, Any]], text: str = "") -> str:
        texts = [
            self._head(call["function"]["name"]).replace(ID, str(number))
            + self.written_arguments(call["function"]["arguments"])
            + self.after_call
            for number, call in enumerate(calls)
        ]
        if not self.around_calls:
            return text + self.between.join(self.opener + each + self.closer for each in texts)
        first, last = self.around_calls
        return text + self.opener + first + self.between.join(texts) + last + self.closer

    def read_calls(self, reader: Reader) -> Reading[bool]:
        first, last = self.around_calls or ("", "")
        if not (yield from self._read_call(reader, first)):
            return False
        while self.around_calls and (yield from self._read_call(reader, self.between)):
            pass
        yield from take_markup(reader, last)
        yield from reader.take_spaced(self.closer)
        return True

    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        head = " /[a-zA-Z0-9_-]{1,40}/ ".join(map(lark.text, self._head(name).split(ID)))
        tail = self.after_call + ("" if self.around_calls else self.closer)
        return f"{head} {self.arguments_in_lark(lark, parameters)} {lark.text(tail)}"

    def list_in_lark(self, lark: Lark, call: str, several: bool) -> str:
        if not self.around_calls:
            return super().list_in_lark(lark, call, several)
        first, last = self.around_calls
        more = f" ({lark.text(self.between)} {call})*" if several else ""
        return f"{lark.text(first)} {call}{more} {lark.text(last + self.closer)}"

    def written_arguments(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def read_arguments(self, reader: Reader, name: str) -> Reading[bool]:
        """Begins the call, unless what follows its name shows it to be none."""
        if not ((yield from reader.take_spaced("{")) and reader.begin(name)):
            return False
        reader.argue("{")
        yield from reader.pass_json(reader.argue, depth=1)
        return True

    def arguments_in_lark(self, lark: Lark, parameters: Schema) -> str:
        return lark.json(parameters)

    def _head(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def _read_call(self, reader: Reader, lead: str) -> Reading[bool]:
        """Reads `lead` and a call, and otherwise nothing."""
        start = reader.at
        if (yield from take_markup(reader, lead + self.before_name)):
            yield from reader.skip(SPACE)
            name = yield from reader.name()
            if self.after_name.startswith(":"):  # A name may hold colons too.
                name, *number = name.rpartition(":")
                reader.at -= sum(map(len, number))
            named = name in reader.functions and (yield from take_markup(reader, self.after_name))
            if named and (yield from self.read_arguments(reader, name)):
                yield from take_markup(reader, self.after_call)
                return True
        reader.at = start
        return False


def take_markup(reader: Reader, markup: str) -> Reading[bool]:
    """Reads it all, whatever white space precedes each of its pieces, and otherwise nothing."""
    start = reader.at
    for piece in _PIECE.findall(markup):
        yield from reader.skip(SPACE)
        found = (yield from reader.name()) if piece == ID else (yield from reader.take(piece))
        if not found:
            reader.at = start
            return False
    return True
