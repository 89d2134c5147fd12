"""Calls that are written as Python's, with keyword arguments: weather(city="Oslo", days=7)."""

import json
import re
from dataclasses import dataclass
from typing import Any

from specrouter.chat.cursor import SPACE, Reading
from specrouter.chat.formats.arguments import arguments_of, as_json, is_text, keys_of, texts_of
from specrouter.chat.formats.named_calls import NamedCalls
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark, quoted

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {c: c for c in "\\'\"/"}
# Some templates write a string with no escapes, so a quote may come inside one, before a word.
_STRINGS = [rf"/{q}([^{q}\\]|\\.|{q}[\w\n])*{q}/" for q in "'\""]
_CONSTANTS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}


@dataclass(frozen=True, kw_only=True)
class PythonCalls(NamedCalls):
    after_name: str = "("
    after_call: str = ")"

    def written_arguments(self, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
        return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)

    def read_arguments(self, reader: Reader, name: str) -> Reading[bool]:
        """Their JSON is closed only if the model has closed them, so a broken call shows as one."""
        odd = [f"{key}=" for key in keys_of(reader.functions[name]) if not key.isidentifier()]
        key = yield from _take_key(reader, odd)
        if not ((key or (yield from reader.sees(")"))) and reader.begin(name)):
            return False
        reader.argue("{")
        while key:
            reader.argue(f"{quoted(key)}: ")
            yield from self._read_value(reader, odd)
            yield from reader.take_spaced(",")
            key = yield from _take_key(reader, odd)
            reader.argue(", " * bool(key))
        reader.argue("}" * (yield from reader.sees(")")))
        return True

    def arguments_in_lark(self, lark: Lark, parameters: Schema) -> str:
        if (arguments := arguments_of(lark, parameters)) is None:
            item = lark.rule(f"/[\\w.-]+=/ {_value_in_lark(lark, parameters.member(''))}")
            return f'({item} (", " {item})*)?'
        first = rest = '""'  # What may follow the bracket, and what may follow a value.
        for key, schema, required in reversed(arguments):
            item = lark.rule(f"{quoted(key + '=')} {_value_in_lark(lark, schema)} {rest}")
            first = lark.rule(item if required else f"{item} | {first}")
            rest = lark.rule(f'", " {item}' if required else f'", " {item} | {rest}')
        return first

    def _read_value(self, reader: Reader, odd: list[str]) -> Reading[None]:
        yield from reader.skip(SPACE)
        if (quote := (yield from reader.peek())) not in ("'", '"'):
            value = (yield from _literal(reader)).strip()
            reader.argue(as_json(value) if (yield from reader.peek()) else "")
            return
        yield from reader.next()
        reader.argue('"')
        while (yield from reader.pass_on(reader.argue_string, quote, "\\")):
            if (yield from reader.next()) != quote:
                yield from _read_escape(reader)
            elif (yield from self._ends_value(reader, odd)):
                reader.argue('"')
                return
            else:
                reader.argue_string(quote)

    def _ends_value(self, reader: Reader, odd: list[str]) -> Reading[bool]:
        """Templates show strings with no escapes, so a quote closes one only before what can follow
        an argument."""
        start = reader.at
        ends = (yield from reader.take_spaced(",")) and bool((yield from _take_key(reader, odd)))
        if not ends and (yield from reader.take_spaced(")")):
            followers = self.between[0], "]", self.closer
            ends = not (yield from reader.peek()) or (yield from reader.sees(*followers))
        reader.at = start
        return ends


def _take_key(reader: Reader, odd: list[str]) -> Reading[str]:
    """Reads white space and then, if they come next, a key and its equals sign. `odd` has those of
    the function that are no names in Python, such as "$top=", which templates write as they are."""
    yield from reader.skip(SPACE)
    start = reader.at
    if (yield from reader.take(*odd)):
        return reader.since(start)[:-1]
    key = yield from reader.name()
    if key and (yield from reader.take_spaced("=")):
        return key
    reader.at = start
    return ""


def _read_escape(reader: Reader) -> Reading[None]:
    """After a backslash. One that Python would keep is kept."""
    start = reader.at
    if (character := (yield from reader.next())) in _ESCAPES:
        reader.argue_string(_ESCAPES[character])
        return
    for _ in range(4 * (character == "u")):
        yield from reader.next()
    if re.fullmatch("u[0-9a-fA-F]{4}", reader.since(start)):
        reader.argue("\\" + reader.since(start))
    else:
        reader.at = start
        reader.argue_string("\\")


def _literal(reader: Reader) -> Reading[str]:
    """The text up to a comma or a closing bracket that is in no string or list of its own."""
    start, depth, quote = reader.at, 0, ""
    while (character := (yield from reader.peek())) and (depth or character not in ",)"):
        yield from reader.next()
        if not quote:
            depth += (character in "([{") - (character in ")]}")
            quote = character * (character in "'\"" and depth > 0)
        elif character == "\\":
            yield from reader.next()
        elif character == quote:
            quote = ""
    return reader.since(start)


def _value_in_lark(lark: Lark, schema: Schema) -> str:
    """As JSON, which Python mostly reads too, or in Python's own spelling of a plain value."""
    spellings = [lark.json(schema)]
    if is_text(schema):
        texts = texts_of(schema)
        listed = [quoted(repr(text)) for text in texts or ()]
        spellings += listed if texts is not None else _STRINGS
    if all(option.values is None for option in schema.options):
        spellings += (word for kind in sorted(schema.types) for word in _CONSTANTS.get(kind, ()))
    return lark.rule(" | ".join(spellings))


LFM2 = PythonCalls(
    signs=("List of tools: ",),
    opener="<|tool_call_start|>",
    closer="<|tool_call_end|>",
    around_calls=("[", "]"),
    between=", ",
)
OLMO3 = PythonCalls(opener="<function_calls>", closer="</function_calls>", around_calls=("", ""))
