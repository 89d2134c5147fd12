"""The JSON of a message, whole or as events."""

import json
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import from_json

from specrouter.chat.parser import Parser
from specrouter.engine.request import Request
from specrouter.server.apis.anthropic.schemas import MessagesBody
from specrouter.server.apis.blocks import Block, BlockReply
from specrouter.server.apis.reporting import new_id
from specrouter.server.dialects import Json

_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(
        self,
        body: MessagesBody,
        model: str,
        request: Request,
        parser: Parser,
        warnings: Sequence[str],
    ) -> None:
        omitted = body.thinking and body.thinking.display == "omitted"
        super().__init__(request, parser, body.shows_reasoning and not omitted, warnings)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._ceiling = body.max_tokens

    def whole(self) -> Json:
        content = [_content(block, done=True) for block in self.blocks]
        return {**self._head, "content": content, **self._ending(), **self._usage(), **self.report}

    def began(self) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": {**self._head, **empty, **self._usage()}}]

    def opened(self, block: Block) -> list[Json]:
        content = _content(block, done=False)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str) -> list[Json]:
        return [_delta(block, *_DELTAS[block.kind], text)]

    def closed(self, block: Block) -> list[Json]:
        signed = [_delta(block, "signature_delta", "signature", block.id)] * (
            block.kind == "thinking"
        )
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def ended(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), **self._usage(), **self.report}
        return [last, {"type": "message_stop"}]

    def _ending(self) -> Json:
        full = "max_tokens" if self.tokens == self._ceiling else "model_context_window_exceeded"
        stopped = "stop_sequence" if self.stop_string else "end_turn"
        reason = {"calls": "tool_use", "length": full, "stop": stopped}[self.reason]
        return {"stop_reason": reason, "stop_sequence": self.stop_string}

    def _usage(self) -> Json:
        """Here the input leaves out what was cached."""
        return {
            "usage": {
                "input_tokens": len(self.request.prompt) - self.cached_tokens,
                "cache_read_input_tokens": self.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": self.tokens,
            }
        }


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {
        "type": "content_block_delta",
        "index": block.index,
        "delta": {"type": kind, field: text},
    }


def _content(block: Block, done: bool) -> Json:
    if block.kind == "thinking":  # Clients replay only thinking that is signed. Nothing checks it.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if done else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {
        "type": "tool_use",
        "id": f"toolu_{block.id}",
        "name": block.name,
        "input": _input(block),
    }


def _input(block: Block) -> Json:
    """As much of it as there is, as the SDK makes of a stream. A model may write no JSON at all."""
    with suppress(ValueError, TypeError):
        value = from_json(block.text, allow_partial=True)
        json.dumps(value, allow_nan=False)
        if isinstance(value, dict):
            return value
    return {}
