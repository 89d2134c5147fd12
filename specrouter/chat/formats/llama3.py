"""Llama 3: the whole answer is one call, in bare JSON."""

from dataclasses import dataclass

from specrouter.chat.cursor import SPACE, Reading
from specrouter.chat.formats.json_calls import JsonCalls
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark

_TAG = "<|python_tag|>"  # Some of its models begin a call with this.
_LIKE_A_CALL = r"/\s*(<\|python_tag\|>)?[\s\[\],;]*\{(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class Llama3(JsonCalls):
    def read_answer(self, reader: Reader) -> Reading[None]:
        start = reader.at
        if reader.functions:
            yield from reader.take_spaced(_TAG)
            if (yield from self.read_calls(reader)):
                yield from reader.skip(SPACE)
            else:
                reader.at = start
        yield from reader.pass_on(reader.say)

    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        if alone:
            return super().call_in_lark(lark, name, parameters, alone)
        # llguidance's lexer would not come back from the call's fixed start to other JSON.
        fields = {"name": {"const": name}, self.key: {"$ref": "#"}}
        call = {"properties": fields, "required": [*fields], "additionalProperties": False}
        return lark.json(parameters.part({"type": "object", **call}))

    def calls_in_lark(self, lark: Lark, call: str, several: bool, free: bool) -> str:
        tag = lark.text(_TAG)
        calls = f"{tag}? {call}" if tag.startswith("<[") else call
        return f"{calls} | {lark.terminal(f'/(?s:.*)/ & ~{_LIKE_A_CALL}')}" if free else calls


LLAMA3 = Llama3(
    signs=("ipython",),
    opener="",
    closer="",
    others=(_TAG,),
    ends=("<|eom_id|>",),
    parallel=False,
    calls_apart=True,
    key="parameters",
)
