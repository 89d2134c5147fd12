"""The library's answers: the engine's output, with its thinking, words and calls told apart."""

import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from specrouter.chat.events import Arguments, End, Event, Reasoning, Text, ToolUse
from specrouter.chat.turn import Calling, Turn
from specrouter.engine.request import Output, Request


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    # The tool's result names this as its `tool_call_id`.
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class ParsedOutput(Output):
    """`text` is all that the model wrote, and these fields are its parts."""

    content: str = ""  # What it says to the user.
    thinking: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # Each comes whole, in one piece.

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the assistant's message, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            written = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(written)
        return message

    @staticmethod
    def join(outputs: Iterable[Output]) -> "ParsedOutput":
        pieces = list(outputs)
        parsed = [piece for piece in pieces if isinstance(piece, ParsedOutput)]
        return ParsedOutput(
            **vars(Output.join(pieces)),
            content="".join(piece.content for piece in parsed),
            thinking="".join(piece.thinking for piece in parsed),
            tool_calls=[call for piece in parsed for call in piece.tool_calls],
        )


class OutputParser:
    """Reads one request's outputs, in order. With no turn, all of the text is content."""

    def __init__(self, request: Request, turn: Turn | None) -> None:
        self._parser = turn.parser() if turn else None
        self._name: str | None = None  # Of the call that is being read.
        self._arguments = ""
        # Special tokens that mark calls reach the parser, and are still skipped in `text`.
        self._skipped: dict[int, str] = {}
        if turn and request.skip_special_tokens:
            of_calls = turn.shown_tokens - replace(turn, calling=Calling()).shown_tokens
            self._skipped = {token: turn.tokenizer.decode([token], False) for token in of_calls}

    def parse(self, output: Output) -> ParsedOutput:
        events: list[Event] = [Text(output.text)]
        if self._parser:
            events = self._parser.feed(output.text, output.finish_reason)
        content, thinking, calls = "", "", []
        for event in events:
            if isinstance(event, ToolUse | End) and self._name:
                was_cut = event == End("length")
                if call := _whole_call(self._name, self._arguments, was_cut):
                    calls.append(call)
                else:
                    content += f"{self._name}({self._arguments}" + ("" if was_cut else ")")
            match event:
                case Text(text):
                    content += text
                case Reasoning(text):
                    thinking += text
                case ToolUse(name=name):
                    self._name, self._arguments = name, ""
                case Arguments(text=text):
                    self._arguments += text
        fields = vars(self._without_skipped(output))
        return ParsedOutput(**fields, content=content, thinking=thinking, tool_calls=calls)

    def _without_skipped(self, output: Output) -> Output:
        if self._skipped.keys().isdisjoint(output.token_ids):
            return output
        proposers = [
            (level, text.replace(self._skipped.get(token, ""), "", 1))
            for token, (level, text) in zip(output.token_ids, output.proposers, strict=True)
        ]
        return replace(output, text="".join(text for _, text in proposers), proposers=proposers)


def _whole_call(name: str, arguments: str, was_cut: bool) -> ToolCall | None:
    """None if the arguments are not a whole JSON object."""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments or ("" if was_cut else "{}")), dict):
            return ToolCall(name, parsed)
    return None
