"""An answer as a row of blocks that open, grow and close, as in Responses and Messages."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from specrouter.chat.events import Arguments, End, Event, Reasoning, Text, ToolUse, append
from specrouter.chat.parser import Parser
from specrouter.engine.request import Output, Request, Tally
from specrouter.server.apis.reporting import events_by_token, new_id, report
from specrouter.server.dialects import Json

Kind = Literal["thinking", "text", "call"]
_KINDS: dict[type, Kind] = {Reasoning: "thinking", Text: "text", Arguments: "call"}


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # A call's.
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)  # Of its text, or of a call's JSON.
    is_cut: bool = False  # By the limit on tokens.

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A call's, if they are a whole JSON object."""
        with suppress(ValueError, TypeError):
            value = from_json(self.text)
            json.dumps(value, allow_nan=False)
            if isinstance(value, dict):
                return value
        return None


class BlockReply(ABC):
    """A `Reply` to one request. Each of the abstract methods gives the events of one moment."""

    def __init__(
        self, request: Request, parser: Parser, shows_thinking: bool, warnings: Sequence[str]
    ) -> None:
        self.request = request
        self.blocks: list[Block] = []
        self.tokens = self.thinking_tokens = self.cached_tokens = 0
        self.reason = ""  # Once it has ended: as in `End`.
        self.stop_string: str | None = None
        self._parser = parser
        self._shows_thinking = shows_thinking
        self._warnings = [*request.warnings, *warnings]
        self._tally = Tally()
        self._has_begun = False
        self._held: Block | None = None

    @property
    def is_complete(self) -> bool:
        return bool(self.reason)

    @property
    def report(self) -> Json:
        return report(self._tally, self._warnings)

    def add(self, index: int, output: Output) -> None:
        self.chunks(index, output)

    def chunks(self, index: int, output: Output) -> list[Json]:
        self.cached_tokens += output.cached_tokens
        self.stop_string, self._tally = output.stop_string, output.metrics or self._tally
        chunks, events = self._begin(), list[Event]()
        for count, token_events in enumerate(
            events_by_token(self._parser, output), self.tokens + 1
        ):
            for event in token_events:
                if isinstance(event, Reasoning):
                    self.thinking_tokens = count
                if self._shows_thinking or not isinstance(event, Reasoning):
                    append(events, event)
        self.tokens += len(output.token_ids)
        for event in events:
            match event:
                case Arguments(_, text) if self._held:
                    self._held.pieces.append(text)
                case ToolUse(_, name) if self.holds_back(name):
                    chunks += self._release()
                    self._held = Block("call", len(self.blocks), name)
                case ToolUse(_, name):
                    chunks += self._release() + self._open("call", name)
                case End(reason):
                    chunks += self._release(is_cut=reason == "length") + self._end(reason)
                case _:
                    chunks += self._release() + self._grow(_KINDS[type(event)], event.text)
        return chunks

    def keep_alive(self) -> list[Json]:
        """The opening events wait until now, or for the first token, which says what was cached."""
        return self._begin() or self.waited()

    def holds_back(self, function: str) -> bool:
        """Whether a call of it waits until it is whole. It must, where the API has no way to show
        arguments that turn out not to be JSON: a call that has been opened cannot be taken back."""
        return False

    def input_of(self, call: Block) -> str | None:
        """What to send of a call that was held back and has `arguments`. None if they are wrong."""
        return call.text

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def began(self) -> list[Json]: ...

    @abstractmethod
    def waited(self) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def ended(self) -> list[Json]: ...

    def _begin(self) -> list[Json]:
        had_begun, self._has_begun = self._has_begun, True
        return [] if had_begun else self.began()

    def _release(self, is_cut: bool = False) -> list[Json]:
        """Sends any call that was held back. One that is unfinished or malformed is only text."""
        call, self._held = self._held, None
        if not call:
            return []
        if not is_cut and call.arguments is not None and (text := self.input_of(call)) is not None:
            return self._open("call", call.name) + self._grow("call", text)
        gap = "\n" if self.blocks and self.blocks[-1].kind == "text" else ""
        return self._grow("text", f"{gap}{call.name}({call.text}{'' if is_cut else ')'}")

    def _open(self, kind: Kind, name: str = "") -> list[Json]:
        chunks = self.closed(self.blocks[-1]) if self.blocks else []
        self.blocks.append(Block(kind, len(self.blocks), name))
        return chunks + self.opened(self.blocks[-1])

    def _grow(self, kind: Kind, text: str) -> list[Json]:
        chunks = [] if self.blocks and self.blocks[-1].kind == kind else self._open(kind)
        self.blocks[-1].pieces.append(text)
        return chunks + self.grew(self.blocks[-1], text)

    def _end(self, reason: str) -> list[Json]:
        chunks = [] if self.blocks else self._open("text")
        if reason == "calls" and not any(block.kind == "call" for block in self.blocks):
            reason = "stop"
        self.reason, self.blocks[-1].is_cut = reason, reason == "length"
        return chunks + self.closed(self.blocks[-1]) + self.ended()
