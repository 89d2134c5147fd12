"""The JSON of a message, whole or as events."""

from collections.abc import Sequence

from specrouter.chat.parser import Parser
from specrouter.engine.request import Request
from specrouter.server.apis.anthropic.schemas import MessagesBody
from specrouter.server.apis.anthropic.signatures import signature_with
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
        super().__init__(request, parser, body.shows_reasoning, warnings)
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._ceiling = body.max_tokens

    def holds_back(self, function: str) -> bool:
        return True

    def whole(self) -> Json:
        content = [self._content(block, done=True) for block in self.blocks]
        return {**self._head, "content": content, **self._ending(), **self._usage(), **self.report}

    def began(self) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": {**self._head, **empty, **self._usage()}}]

    def waited(self) -> list[Json]:
        return [{"type": "ping"}]

    def opened(self, block: Block) -> list[Json]:
        content = self._content(block, done=False)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str) -> list[Json]:
        is_omitted = block.kind == "thinking" and self._omits_thinking
        return [] if is_omitted else [_delta(block, *_DELTAS[block.kind], text)]

    def closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "thinking":
            return [stop]
        return [_delta(block, "signature_delta", "signature", self._signature(block)), stop]

    def ended(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), **self._usage(), **self.report}
        return [last, {"type": "message_stop"}]

    def _content(self, block: Block, done: bool) -> Json:
        if block.kind == "thinking":
            thinking = "" if self._omits_thinking else block.text
            signature = self._signature(block) if done else ""
            return {"type": "thinking", "thinking": thinking, "signature": signature}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        call = {"id": f"toolu_{block.id}", "name": block.name}
        return {"type": "tool_use", **call, "input": block.arguments if done else {}}

    def _signature(self, block: Block) -> str:
        """Clients send back only thinking that is signed. Nothing checks it."""
        return signature_with(block.text) if self._omits_thinking else block.id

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
