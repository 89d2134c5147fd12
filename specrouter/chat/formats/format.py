"""What all formats share: thinking, then text with calls in it. A family says what differs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from specrouter.chat.cursor import SPACE, Reading
from specrouter.chat.reader import Reader
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]]  # As templates take them: {"type": "function", "function": {...}}.
# Where the prompt leaves the model: before any thinking, in it, or in the midst of its answer.
Stage = Literal["start", "thinking", "answer"]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Of a message. All are in use.


@dataclass(frozen=True, kw_only=True)
class ChatFormat(ABC):
    signs: tuple[str, ...] = ()  # If its calls alone do not tell it: what its templates all hold.
    opener: str = "<tool_call>"  # Of a call, or of a list of them.
    closer: str = "</tool_call>"
    between: str = "\n"  # A closer and the next opener.
    think_opener: str = "<think>"
    think_closer: str = "</think>"
    text_opener: str = ""  # Of an answer in words. It is dropped,
    text_closers: tuple[str, ...] = ()  # as is any of these.
    others: tuple[str, ...] = ()  # Further markers in its answers.
    ends: tuple[str, ...] = ()  # Tokens that end a turn, though a checkpoint may not list them.
    parallel: bool = True  # Whether a turn may hold several calls.
    calls_apart: bool = False  # Whether its templates drop or misplace text beside a call.
    trained: bool = True  # Whether the model knows it from its training.

    def markers(self, calling: bool) -> tuple[str, ...]:
        """Those that must reach its reader even if they are special tokens."""
        always = self.think_opener, self.think_closer, self.text_opener, *self.text_closers
        return tuple(filter(None, (*always, *(self.call_markers() if calling else ()))))

    def call_markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.others

    def fit(self, message: Message) -> Messages:
        """A message of the history, as this family's templates need it."""
        if not (self.calls_apart and message["content"] and "tool_calls" in message):
            return [message]
        said = {key: value for key, value in message.items() if key != "tool_calls"}
        return [said, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]

    def read(self, reader: Reader, stage: Stage) -> Reading[None]:
        opened = stage != "answer" and (yield from reader.take_spaced(self.think_opener))
        if opened or stage == "thinking":
            yield from self._read_thinking(reader)
        if self.text_opener and stage != "answer":
            yield from reader.take_spaced(self.text_opener)
        yield from self.read_answer(reader)

    def read_answer(self, reader: Reader) -> Reading[None]:
        markers = [self.opener] * bool(reader.functions) + [*self.text_closers]
        if not markers:
            yield from reader.pass_on(reader.say)
        while (yield from reader.peek()):
            start = reader.at
            if reader.functions and (yield from reader.take_spaced(self.opener)):
                if (yield from self.read_calls(reader)):
                    yield from reader.skip(SPACE)
                else:
                    reader.say(reader.since(start))
            elif (yield from reader.pass_on(reader.say, *markers, padding="\n")):
                for closer in self.text_closers:
                    yield from reader.take_spaced(closer)

    @abstractmethod
    def read_calls(self, reader: Reader) -> Reading[bool]:
        """Reads what follows an opener, with its closer. False if that is no call after all."""

    def thinking_in_lark(self, lark: Lark, opened: bool) -> str:
        rest = f"{lark.until(self.think_closer)} /\\n{{1,2}}/?"
        return rest if opened else f"/\\n{{1,2}}/? {lark.text(self.think_opener)} {rest}"

    def answer_in_lark(self, lark: Lark, text: str) -> str:
        """An answer that is `text` and has no calls."""
        before = f"({lark.text(self.text_opener)})? " if self.text_opener else ""
        after = f" ({lark.text(self.text_closers[-1])})?" if self.text_closers else ""
        return f"{before}{text}{after}"

    @abstractmethod
    def call_in_lark(self, lark: Lark, name: str, parameters: Schema, alone: bool) -> str:
        """From after the opener. It is not `alone` if the answer may be JSON instead."""

    def calls_in_lark(self, lark: Lark, call: str, several: bool, free: bool) -> str:
        """An answer of calls. If it is `free`, text may come before them, or instead of them."""
        rest = self.list_in_lark(lark, call, several)
        if free:
            return f"{self.answer_in_lark(lark, lark.prose())} | {lark.until(self.opener)} {rest}"
        return f"{lark.text(self.opener)} {rest}"

    def list_in_lark(self, lark: Lark, call: str, several: bool) -> str:
        """All that follows the first opener."""
        more = f" ({lark.text(self.between + self.opener)} {call})*" if several else ""
        return f"{call}{more} {lark.text(self.between)}?"

    def _read_thinking(self, reader: Reader) -> Reading[None]:
        """Some models call without closing it. Calls that are not the last words are only plans."""
        opener = [self.opener] if self.opener and reader.functions else []
        tried = 0
        yield from reader.skip("\n")
        while (yield from reader.pass_on(reader.think, self.think_closer, *opener, padding="\n")):
            start = reader.at
            if (yield from reader.take_spaced(self.think_closer)):
                yield from reader.skip("\n")
                return
            if start >= tried:
                if (yield from self._ends_in_calls(reader)):
                    reader.at = start
                    return
                tried, reader.at = reader.at, start
            yield from reader.take_spaced(self.opener)
            reader.think(reader.since(start))

    def _ends_in_calls(self, reader: Reader) -> Reading[bool]:
        start, called = reader.at, True
        with reader.rehearsal():
            while called and (yield from reader.take_spaced(self.opener)):
                called = yield from self.read_calls(reader)
        yield from reader.skip(SPACE)
        ended = called and not (yield from reader.peek()) and reader.finish_reason == "stop"
        return ended and self.think_closer not in reader.since(start)


@dataclass(frozen=True, kw_only=True)
class WritableFormat(ChatFormat):
    """It can also serve a template that leaves out the tools, or an assistant's calls."""

    @abstractmethod
    def written(self, calls: list[dict[str, Any]], text: str = "") -> str:
        """An answer of this text and then these calls."""
