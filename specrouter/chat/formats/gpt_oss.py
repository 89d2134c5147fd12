"""gpt-oss: an answer is several messages. Each one's header names a channel, or a function.

LLM-jp 4 writes the same, with a space after each marker.
"""

import re
from dataclasses import dataclass

from specrouter.chat.cursor import SPACE, Reading
from specrouter.chat.formats.format import ChatFormat, Message, Messages, Stage
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark

_START, _CHANNEL, _JSON = "<|start|>assistant", "<|channel|>", " <|constrain|>json"
_TO, _BODY, _END = "to=functions.", "<|message|>", "<|end|>"
_ENDS = (_END, "<|call|>", "<|return|>")
_LAST_BODY = r"/(?s:.*)/ & ~/(?s:.*)<\|(end|call|return)\|>(?s:.*)/"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")


@dataclass(frozen=True, kw_only=True)
class GptOss(ChatFormat):
    def markers(self, calling: bool) -> tuple[str, ...]:
        return _START, _CHANNEL, _JSON, _BODY, *_ENDS

    def fit(self, message: Message) -> Messages:
        """Beside a call, its template takes either text or thinking."""
        if not (message.get("tool_calls") and message.get("reasoning_content")):
            return [message]
        thought = "\n\n".join(filter(None, (message["reasoning_content"], message["content"])))
        return [message | {"content": "", "reasoning_content": thought}]

    def read(self, reader: Reader, stage: Stage) -> Reading[None]:
        if stage != "start":
            emit = reader.think if stage == "thinking" else reader.say
            yield from reader.pass_on(emit, *_ENDS, _CHANNEL, f" {_TO}")
            yield from reader.take(*_ENDS)
        while (yield from reader.peek()):
            yield from reader.take_spaced("<|start|>", "assistant")
            if not (yield from self.read_calls(reader)):
                yield from reader.pass_on(reader.say, *_ENDS)
            yield from reader.take(*_ENDS)

    def read_calls(self, reader: Reader) -> Reading[bool]:
        """Reads any message up to its end, but only the header of one that is text."""
        start = reader.at
        yield from reader.skip(SPACE)
        if not (yield from reader.sees(_CHANNEL, "to=")):
            reader.at = start
            return False
        header = yield from reader.gather(_BODY)
        yield from reader.take(f"{_BODY} " if f"{_CHANNEL} " in header else _BODY, _BODY)
        if (recipient := _RECIPIENT.search(header)) and reader.begin(recipient[1]):
            yield from reader.pass_on(reader.argue, *_ENDS)
        elif f"{_CHANNEL}analysis" in header.replace(" ", ""):
            yield from reader.pass_on(reader.think, *_ENDS)
        else:
            return False
        return True

    def thinking_in_lark(self, lark: Lark, opened: bool) -> str:
        rest = f"{lark.until(_END)} {lark.text(_START)}"
        return rest if opened else f"{lark.text(self.think_opener)} {rest}"

    def answer_in_lark(self, lark: Lark, text: str) -> str:
        headers = (lark.text(f"{_CHANNEL}final{kind}{_BODY}") for kind in ("", _JSON))
        return f"({' | '.join(headers)}) {text}"

    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        to, channel = f" {_TO}{name}", f"{_CHANNEL}commentary"
        headers = (
            lark.text(f"{address}{kind}{_BODY}")
            for address in (channel + to, to + channel)
            for kind in (_JSON, " json", " <|constrain|> json")
        )
        return f"({' | '.join(headers)}) {lark.json(parameters)}"

    def calls_in_lark(self, lark: Lark, call: str, several: bool, free: bool) -> str:
        if not free:
            return call
        remark = f"{lark.text(f'{_CHANNEL}commentary{_BODY}')} {self.thinking_in_lark(lark, True)}"
        return f"({remark})? ({call} | {self.answer_in_lark(lark, lark.terminal(_LAST_BODY))})"


GPT_OSS = GptOss(
    signs=(_CHANNEL, _BODY),
    opener=_TO,
    think_opener=f"{_CHANNEL}analysis{_BODY}",
    think_closer=_END,
    ends=_ENDS[1:],
    parallel=False,
)
