"""The answer that a prompt awaits: what it may look like, and how it is read."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from specrouter.chat.described import DescribedParser, Description
from specrouter.chat.formats.format import ChatFormat, Stage
from specrouter.chat.formats.generic import GENERIC
from specrouter.chat.parser import AnswerFinder, FormatParser, Parser
from specrouter.chat.reader import Reader
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.json_schema import Schema
from specrouter.sampling.lark import Lark

_TAIL = 40  # Tokens that hold any marker even byte by byte, and some line breaks after it.


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool = False


@dataclass(frozen=True)
class Calling:
    functions: tuple[Function, ...] = ()  # Those that the model may call.
    required: bool = False
    several: bool = True

    @property
    def is_enforced(self) -> bool:
        return self.required or any(function.strict for function in self.functions)


@dataclass(frozen=True)
class Turn:
    tokenizer: Tokenizer
    prompt: list[int]
    format: ChatFormat
    stage: Stage
    calling: Calling = field(default_factory=Calling)
    description: Description | None = None  # If it, and not the format, reads the answer.
    warnings: tuple[str, ...] = ()

    @staticmethod
    def after(tokenizer: Tokenizer, prompt: list[int]) -> "Turn":
        """For a prompt that is no conversation. Its writer may still have opened a <think>."""
        thinking = tail_of(tokenizer, prompt).endswith(GENERIC.think_opener)
        return Turn(tokenizer, prompt, GENERIC, "thinking" if thinking else "answer")

    @property
    def markers(self) -> tuple[str, ...]:
        return self.format.markers(bool(self.calling.functions))

    @property
    def shown_tokens(self) -> frozenset[int]:
        """The special tokens that its parser must see."""
        described = self.description.text if self.description else ""
        return self.tokenizer.specials_in(" ".join([*self.markers, described]))

    def parser(self) -> Parser:
        functions = self.calling.functions
        schemas = {f.name: Schema(f.parameters, f.parameters) for f in functions}
        reader = Reader(schemas, self.calling.several)
        if not self.description:
            return FormatParser(self.format, reader, self.stage)
        tools = [{"name": f.name, "parameters": f.parameters} for f in functions]
        return DescribedParser(self.description, self._prompt_text, tools, self.format, reader)

    def answer_finder(self) -> AnswerFinder:
        return AnswerFinder(self.parser(), self.format.opener)

    def is_spelt_by(self, grammar: str) -> bool:
        """Whether a client's grammar has the model's markup in it, and so is for all the output."""
        described = self.description.openers if self.description else []
        return any(marker in grammar for marker in (*self.format.markers(True), *described))

    def in_lark(self, lark: Lark, text: str | None) -> str | None:
        """The whole output, if anything in it is enforced. `text` is an answer with no call."""
        form, calling, choices = self.format, self.calling, []
        if text and not calling.required:
            choices.append(text if self.stage == "answer" else form.answer_in_lark(lark, text))
        if calling.functions and (text or calling.is_enforced):
            lark.param, free = "tools", not (text or calling.required)
            each = (self._call_in_lark(lark, f, free, not choices) for f in calling.functions)
            call = lark.rule(" | ".join(each))
            choices.append(form.calls_in_lark(lark, call, calling.several, free))
        if not choices:
            return None
        answer = lark.rule(" | ".join(choices))
        if self.stage == "thinking":
            return f"{form.thinking_in_lark(lark, True)} {answer}"
        return f"({form.thinking_in_lark(lark, False)})? {answer}" if self._may_think else answer

    @property
    def _may_think(self) -> bool:
        """Whether the model may yet open a block of thinking. The prompt may have closed one."""
        form, closed = self.format, tail_of(self.tokenizer, self.prompt).endswith
        known = form.think_opener in self.tokenizer.chat_template or bool(
            self.description and form.think_opener in self.description.text
        )
        return known and self.stage == "start" and not closed(form.think_closer)

    def _call_in_lark(self, lark: Lark, function: Function, free: bool, alone: bool) -> str:
        given = {"additionalProperties": False} if not function.parameters else function.parameters
        schema = {"type": "object", **({} if free and not function.strict else given)}
        parameters = lark.enforceable(schema, function.strict, f" ({function.name})")
        return lark.rule(self.format.call_in_lark(lark, function.name, parameters, alone))

    @cached_property
    def _prompt_text(self) -> str:
        return self.tokenizer.decode(self.prompt, False)


def tail_of(tokenizer: Tokenizer, prompt: list[int]) -> str:
    return tokenizer.decode(prompt[-_TAIL:], False).rstrip()
