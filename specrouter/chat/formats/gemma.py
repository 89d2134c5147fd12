"""Gemma 4: call:name{key:value}, with a marker for quotes. Earlier Gemmas know of no tools."""

import re
from dataclasses import dataclass

from specrouter.chat.cursor import SPACE, Reading
from specrouter.chat.formats.arguments import arguments_of, as_json, is_text, texts_of
from specrouter.chat.formats.format import ChatFormat
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark, quoted

_QUOTE = '<|"|>'
_PUNCTUATION = '{}[],:"<'


@dataclass(frozen=True, kw_only=True)
class Gemma(ChatFormat):
    def read_calls(self, reader: Reader) -> Reading[bool]:
        if not (yield from reader.take_spaced("call:")):
            return False
        name = yield from reader.name()
        if (yield from reader.peek()) != "{" or not reader.begin(name):
            return False
        yield from _read_object(reader)
        yield from reader.take_spaced(self.closer)
        return True

    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        head = quoted(f"call:{name}{{")
        if (arguments := arguments_of(lark, parameters)) is None:
            return f"{head} {lark.until(self.closer)}"
        # Its template sorts the keys. `first` follows the brace, and `rest` follows a value.
        first = rest = lark.text("}" + self.closer)
        for key, schema, required in sorted(arguments, key=lambda a: a.key.lower(), reverse=True):
            written = key if re.fullmatch(r"[\w.$-]+", key) else f"{_QUOTE}{key}{_QUOTE}"
            item = lark.rule(f"{lark.text(written + ':')} {_value_in_lark(lark, schema)} {rest}")
            first = lark.rule(item if required else f"{item} | {first}")
            rest = lark.rule(f'"," {item}' if required else f'"," {item} | {rest}')
        return f"{head} {first}"


def _read_object(reader: Reader) -> Reading[None]:
    """Passes it on as JSON. Parts of it may be JSON already."""
    depth = 0
    while character := (yield from reader.peek()):
        if (yield from reader.take(_QUOTE)):
            reader.argue('"')
            yield from reader.pass_on(reader.argue_string, _QUOTE)
            reader.argue('"' * (yield from reader.take(_QUOTE)))
        elif character == '"':
            yield from reader.pass_json(reader.argue)
        elif character not in _PUNCTUATION:
            word = (yield from reader.span(lambda c: c not in _PUNCTUATION)).strip(SPACE)
            is_key = (yield from reader.peek()) == ":"
            reader.argue(word and (quoted(word) if is_key else as_json(word)))
        elif character == "<":
            return
        else:
            reader.argue((yield from reader.next()) + " " * (character in ",:"))
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return


def _value_in_lark(lark: Lark, schema: Schema) -> str:
    """Strings and lists of them are in Gemma's own notation, and anything else is held as JSON."""
    if is_text(schema):
        texts, null = texts_of(schema), ['"null"'] * ("null" in schema.types)
        listed = [lark.text(f"{_QUOTE}{text}{_QUOTE}") for text in texts or () if text is not None]
        return lark.rule(
            " | ".join((listed or [f"{lark.text(_QUOTE)} {lark.until(_QUOTE)}"]) + null)
        )
    items = schema.part(schema.get("items", dict))
    if schema.keywords == {"type", "items"} and schema.types == {"array"} and is_text(items):
        item = _value_in_lark(lark, items)
        return f'"[" ({item} ("," {item})*)? "]"'
    return lark.json(schema)


GEMMA = Gemma(
    signs=("<|tool_call>",),
    opener="<|tool_call>",
    closer="<tool_call|>",
    between="",
    think_opener="<|channel>thought",
    think_closer="<channel|>",
    others=(_QUOTE,),
    calls_apart=True,
    ends=("<|tool_response>",),
)
