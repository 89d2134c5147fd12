"""Calls with a tag around each key and value. A string is written bare, and the rest as JSON."""

import re
from dataclasses import dataclass

from specrouter.chat.cursor import SPACE, Reading
from specrouter.chat.formats.arguments import arguments_of, as_json, is_text, texts_of
from specrouter.chat.formats.format import ChatFormat
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark, quoted


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(ChatFormat):
    """Its fields are as the template writes them. In reading, white space between tags is free."""

    before_name: str = ""
    after_name: str = ""
    before_key: str
    after_key: str
    padding: str = ""  # On both sides of a value.
    after_value: str
    before_closer: str = ""

    def markers(self, calling: bool) -> tuple[str, ...]:
        tags = self.before_name + self.before_key + self.after_key + self.after_value
        own = re.findall(r"<[^<>=]+>", tags + self.before_closer) if calling else []
        return (*super().markers(calling), *own)

    def read_calls(self, reader: Reader) -> Reading[bool]:
        if not (yield from reader.take_spaced(*_tags(self.before_name), "")):
            return False
        name = yield from reader.name()
        if not ((yield from reader.take(self.after_name)) and reader.begin(name)):
            return False
        reader.argue("{")
        comma, after_key = "", _tags(self.after_key)
        while (yield from reader.take_spaced(*_tags(self.before_key))):
            key = (yield from reader.gather(after_key[0])).strip()
            yield from reader.take_spaced(*after_key)
            yield from reader.take(self.padding)
            reader.argue(f"{comma}{quoted(key)}: ")
            if not (yield from self._read_value(reader, reader.functions[name].member(key))):
                return True
            comma = ", "
        reader.argue("}")
        yield from reader.take_spaced(*_tags(self.before_closer))
        yield from reader.skip(SPACE)
        yield from reader.take(self.closer)
        return True

    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        head = lark.text(self.before_name + name + self.after_name)
        if (arguments := arguments_of(lark, parameters)) is None:
            key = f"{lark.text(self.before_key)} /[^<>\\n]+/ {lark.text(self.after_key)}"
            parts = [f"({key} {lark.until(self.after_value)})*"]
        else:
            parts = [
                f"({lark.text(self.before_key + key + self.after_key + self.padding)} "
                f"{self._value_in_lark(lark, schema)}){'' if required else '?'}"
                for key, schema, required in arguments
            ]
        return " ".join([head, *parts, lark.text(self.before_closer + self.closer)])

    def _read_value(self, reader: Reader, schema: Schema) -> Reading[bool]:
        """False if the answer ends inside it. What can only be a string streams."""
        ends = self.padding + self.after_value, self.after_value
        types, text = schema.types, is_text(schema)
        not_bare = ["null", "None"] * ("null" in types) + ['"'] * (not text)
        if "string" in types <= {"string", "null"} and not (yield from reader.sees(*not_bare)):
            reader.argue('"')
            ended = yield from reader.pass_on(reader.argue_string, *ends)
            reader.argue('"' * ended)
        else:
            value = yield from reader.gather(*ends)
            reader.argue(as_json(value, types - {"string"} if text else types))
        return (yield from reader.take(*ends))

    def _value_in_lark(self, lark: Lark, schema: Schema) -> str:
        """A string with a pattern or a length is held to it as JSON, and so is in quotes."""
        end = self.padding + self.after_value
        if schema.options and not any(option.keywords for option in schema.options):
            return lark.until(self.after_value)
        if not is_text(schema):
            return f"{lark.json(schema)} {lark.text(end)}"
        if texts := texts_of(schema):
            return lark.rule(
                " | ".join(lark.text(f"{'null' if t is None else t}{end}") for t in texts)
            )
        return lark.until(self.after_value)


def _tags(text: str) -> list[str]:
    return re.findall(r"\S[^<\s]*", text)
