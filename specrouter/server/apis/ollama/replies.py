"""The JSON of an answer at `/api/chat` or `/api/generate`, whole or line by line."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from specrouter.chat.events import End, Event, Text
from specrouter.chat.turn import Turn
from specrouter.engine.request import Output, Request
from specrouter.errors import RequestError
from specrouter.server.apis.blocks import Block, BlockReply
from specrouter.server.apis.ollama.schemas import OllamaBody, OllamaGenerateBody
from specrouter.server.apis.openai.schemas import MAX_LOGPROB_ENTRIES
from specrouter.server.apis.service import Order
from specrouter.server.dialects import Json


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(seconds or time.time(), UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(since: float, until: float | None = None) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(1e9 * ((until or time.monotonic()) - since)))


def line_of(
    body: OllamaBody, model: str, text: str = "", thinking: str = "", calls: Sequence[Json] = ()
) -> Json:
    head = {"model": model, "created_at": timestamp(), "done": False}
    more = {key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    if isinstance(body, OllamaGenerateBody):
        return {**head, "response": text, **more}
    return {**head, "message": {"role": "assistant", "content": text, **more}}


class _AsItIs:
    """The parser of an answer to a raw prompt."""

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        events: list[Event] = [Text(text)] if text else []
        return [*events, End(finish_reason)] if finish_reason else events


class OllamaReply(BlockReply):
    def __init__(
        self,
        body: OllamaBody,
        order: Order,
        request: Request,
        turn: Turn | None,
        warnings: Sequence[str],
        arrived: float,
    ) -> None:
        super().__init__(request, turn.parser() if turn else _AsItIs(), True, warnings)
        self._body = body
        self._order = order
        self._arrived, self._prepared, self._first_token = arrived, time.monotonic(), 0.0
        self._token_ids: list[int] = []
        self._logprobs: list[Json] = []  # Those that are not sent yet.

    def chunks(self, index: int, output: Output) -> list[Json]:
        self._first_token = self._first_token or time.monotonic()
        self._token_ids += output.token_ids
        self._logprobs += (
            self._scored(each.token, each.value)
            | {"top_logprobs": [self._scored(*other) for other in each.top]}
            for each in output.logprobs
        )
        if len(self._logprobs) * (1 + self._body.top_logprobs) > MAX_LOGPROB_ENTRIES:
            limit = f"an answer with over {MAX_LOGPROB_ENTRIES} logprobs must be streamed"
            raise RequestError(limit, "logprobs")
        lines = super().chunks(index, output)
        if lines and self._logprobs and self._body.stream:
            lines[0]["logprobs"], self._logprobs = self._logprobs, []
        return lines

    def whole(self) -> Json:
        def joined(kind: str) -> str:
            return "".join(block.text for block in self.blocks if block.kind == kind)

        calls = [self._call(block) for block in self.blocks if block.kind == "call"]
        line = self._line(joined("text"), joined("thinking"), calls) | self._summary()
        return line | ({"logprobs": self._logprobs} if self._logprobs else {})

    def holds_back(self, function: str) -> bool:
        return True

    def began(self) -> list[Json]:
        return []

    waited = began

    def opened(self, block: Block) -> list[Json]:
        return []

    closed = opened

    def grew(self, block: Block, text: str) -> list[Json]:
        if block.kind == "call":
            return [self._line(calls=[self._call(block)])]
        return [self._line(text) if block.kind == "text" else self._line(thinking=text)]

    def ended(self) -> list[Json]:
        return [self._line() | self._summary()]

    def _line(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        return line_of(self._body, self._order.model, text, thinking, calls)

    def _call(self, block: Block) -> Json:
        index = sum(other.kind == "call" for other in self.blocks[: block.index])
        function = {"index": index, "name": block.name, "arguments": block.arguments}
        return {"id": f"call_{block.id}", "function": function}

    def _scored(self, token: int, logprob: float) -> Json:
        data = self._order.pool.tokenizer.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    def _summary(self) -> Json:
        remembers = isinstance(self._body, OllamaGenerateBody) and not self._body.raw
        return {
            "done": True,
            "done_reason": "length" if self.reason == "length" else "stop",
            **({"context": self.request.prompt + self._token_ids} if remembers else {}),
            "total_duration": nanoseconds(self._arrived),
            "load_duration": nanoseconds(self._arrived, self._prepared),
            "prompt_eval_count": len(self.request.prompt),
            "prompt_eval_duration": nanoseconds(self._prepared, self._first_token),
            "eval_count": self.tokens,
            "eval_duration": nanoseconds(self._first_token),
            **self.report,
        }
