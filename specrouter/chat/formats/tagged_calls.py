"""Calls with a tag around each key and value. A string is written bare, and the rest as JSON."""

import json
from dataclasses import dataclass
from typing import Any

from specrouter.chat.cursor import Reading
from specrouter.chat.formats.arguments import arguments_of, as_json, is_text, texts_of
from specrouter.chat.formats.named_calls import NamedCalls, take_markup
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark, quoted


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(NamedCalls):
    before_key: str
    after_key: str
    padding: str = ""  # On both sides of a value.
    after_value: str
    quotes: tuple[str, str] | None = None  # That a string may have around it.

    def written_arguments(self, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
        return "".join(
            f"{self.before_key}{key}{self.after_key}{self.padding}"
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            f"{self.padding}{self.after_value}"
            for key, value in pairs
        )

    def read_arguments(self, reader: Reader, name: str) -> Reading[bool]:
        """Their JSON is closed only if the model has closed them, so a broken call shows as one."""
        more = yield from take_markup(reader, self.before_key)
        if not ((more or (yield from self._sees_end(reader))) and reader.begin(name)):
            return False
        reader.argue("{")
        comma = ""
        while more:
            key = (yield from reader.gather(self.after_key.partition(">")[0] + ">")).strip()
            yield from take_markup(reader, self.after_key)
            yield from reader.take(self.padding)
            reader.argue(f"{comma}{quoted(key)}: ")
            if not (yield from self._read_value(reader, reader.functions[name].member(key))):
                return True
            comma, more = ", ", (yield from take_markup(reader, self.before_key))
        reader.argue("}" * (yield from self._sees_end(reader)))
        return True

    def arguments_in_lark(self, lark: Lark, parameters: Schema) -> str:
        if (arguments := arguments_of(lark, parameters)) is None:
            key = f'{lark.text(self.before_key)} /[^<>"\\n]+/ {lark.text(self.after_key)}'
            return f"({key} {lark.until(self.after_value)})*"
        return " ".join(
            f"({lark.text(self.before_key + key + self.after_key + self.padding)} "
            f"{self._value_in_lark(lark, schema)}){'' if required else '?'}"
            for key, schema, required in arguments
        )

    def _sees_end(self, reader: Reader) -> Reading[bool]:
        start = reader.at
        ended = bool(self.after_call.strip()) and (yield from take_markup(reader, self.after_call))
        ended = ended or (yield from reader.take_spaced(self.closer))
        reader.at = start
        return ended

    def _read_value(self, reader: Reader, schema: Schema) -> Reading[bool]:
        """False if the answer ends inside it. What can only be a string streams."""
        ends = self.padding + self.after_value, self.after_value
        types, text = schema.types, is_text(schema)
        not_bare = ["null", "None"] * ("null" in types) + ['"'] * (not text)
        in_quotes = self.quotes and (yield from reader.take(self.quotes[0]))
        if self.quotes and in_quotes:
            ends = self.quotes[1] + ends[0], self.quotes[1] + ends[1]
        bare = "string" in types <= {"string", "null"}
        if in_quotes or (bare and not (yield from reader.sees(*not_bare))):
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
