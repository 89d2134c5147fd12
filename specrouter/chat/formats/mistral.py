"""Mistral: [TOOL_CALLS]name[ARGS]{…} for each call, or in older models a JSON list of them."""

import hashlib
import re
from dataclasses import dataclass, replace

from specrouter.chat.cursor import Reading
from specrouter.chat.formats.format import Message, Messages
from specrouter.chat.formats.json_calls import JsonCalls
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark

_ARGS, _CALL_ID = "[ARGS]", "[CALL_ID]"
_ID = "[a-zA-Z0-9]{9}"  # Some of its templates refuse any other.


@dataclass(frozen=True, kw_only=True)
class Mistral(JsonCalls):
    def fit(self, message: Message) -> Messages:
        if message["role"] == "tool":
            return [message | {"tool_call_id": _short(message["tool_call_id"])}]
        calls = [call | {"id": _short(call["id"])} for call in message.get("tool_calls", ())]
        return [message | {"tool_calls": calls} if calls else message]

    def read_calls(self, reader: Reader) -> Reading[bool]:
        yield from reader.skip(" ")
        if not (name := (yield from reader.name())):
            return (yield from super().read_calls(reader))
        if (yield from reader.take(_CALL_ID)):
            yield from reader.name()
        yield from reader.take(_ARGS)
        if not ((yield from reader.take_spaced("{")) and reader.begin(name)):
            return False
        reader.argue("{")
        yield from reader.pass_json(reader.argue, depth=1)
        return True

    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        if self.listed:
            return super().call_in_lark(lark, name, parameters, alone)
        numbered = f"({lark.text(_CALL_ID)} /{_ID}/)?"
        return f"{lark.text(name)} {numbered} {lark.text(_ARGS)} {lark.json(parameters)}"


def _short(call_id: str) -> str:
    fits = re.fullmatch(_ID, call_id)
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]


MISTRAL = Mistral(
    signs=("[TOOL_CALLS]", _ARGS),
    opener="[TOOL_CALLS]",
    closer="",
    between="",
    think_opener="[THINK]",
    think_closer="[/THINK]",
    others=(_ARGS, _CALL_ID),
)
MISTRAL_LISTED = replace(MISTRAL, signs=("[TOOL_CALLS]",), listed=True)
