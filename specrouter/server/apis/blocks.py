"""An answer as a row of blocks that open, grow and close, as in Responses and Messages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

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
        chunks, events = [] if self.tokens else self.began(), list[Event]()
        for count, own in enumerate(events_by_token(self._parser, output), self.tokens + 1):
            for event in own:
                if isinstance(event, Reasoning):
                    self.thinking_tokens = count
                if self._shows_thinking or not isinstance(event, Reasoning):
                    append(events, event)
        self.tokens += len(output.token_ids)
        for event in events:
            match event:
                case ToolUse(_, name):
                    chunks += self._open("call", name)
                case End(reason):
                    chunks += self._end(reason)
                case _:
                    chunks += self._grow(_KINDS[type(event)], event.text)
        return chunks

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def began(self) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def ended(self) -> list[Json]: ...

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
        self.reason, self.blocks[-1].is_cut = reason, reason == "length"
        return chunks + self.closed(self.blocks[-1]) + self.ended()
