"""The JSON of a response, whole or as events."""

import json
import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from specrouter.chat.parser import Parser
from specrouter.engine.request import Request
from specrouter.server.apis.blocks import Block, BlockReply
from specrouter.server.apis.reporting import new_id
from specrouter.server.apis.responses.schemas import ResponsesBody
from specrouter.server.apis.responses.tools import Callee
from specrouter.server.dialects import Json

_IDS = {"thinking": "rs_", "text": "msg_", "call": "fc_"}
# By the kind of block or of tool. A search's arguments come only in its item.
_STREAMS = {
    "thinking": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "user"}
_ECHOED_AS_GIVEN = {"tools", "tool_choice", "text"}


class ResponsesReply(BlockReply):
    def __init__(
        self,
        body: ResponsesBody,
        model: str,
        request: Request,
        parser: Parser,
        warnings: Sequence[str],
        callees: Mapping[str, Callee],
    ) -> None:
        super().__init__(request, parser, body.shows_reasoning, warnings)
        self._callees = callees
        self._numbers = count()
        asked = body.model_dump(include=_ECHOED_AS_GIVEN, by_alias=True, exclude_unset=True)
        given = json.loads(json.dumps(asked), parse_constant=lambda _: None)  # JSON has no NaN.
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(body, name) for name in sorted(_ECHOED)},
            **{"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}, **given},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "store": False,
            "error": None,
        }

    def holds_back(self, function: str) -> bool:
        return self._callees[function].type != "function"

    def input_of(self, call: Block) -> str | None:
        if self._callees[call.name].type != "custom":
            return call.text
        match list((call.arguments or {}).values()):
            case [str(text)]:  # Whatever the model has called it.
                return text
        return None

    def whole(self) -> Json:
        prompt, cut = len(self.request.prompt), self.reason == "length"
        return {
            **self._head,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self.blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": self.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": self.tokens,
                "output_tokens_details": {"reasoning_tokens": self.thinking_tokens},
                "total_tokens": prompt + self.tokens,
            },
            **self.report,
        }

    def began(self) -> list[Json]:
        return [self._event("created", response=self._so_far()), *self.waited()]

    def waited(self) -> list[Json]:
        return [self._event("in_progress", response=self._so_far())]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, done=False)
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._about(block, "content_part.added", part=_part(block)))
        return events

    def grew(self, block: Block, text: str) -> list[Json]:
        return self._of_stream(block, "delta", delta=text)

    def closed(self, block: Block) -> list[Json]:
        item = self._item(block, done=True)
        if block.kind == "call":
            fields = {key: item[key] for key in ("name", "arguments", "input") if key in item}
            events = self._of_stream(block, "done", **fields)
        else:
            events = self._of_stream(block, "done", text=block.text)
            events.append(self._about(block, "content_part.done", part=_part(block)))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def ended(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def _so_far(self) -> Json:
        """With all the output that has been sent: a client may put this in place of its own."""
        output = [self._item(block, done=True) for block in self.blocks]
        if output:
            output[-1]["status"] = "in_progress"
        unfinished = {"status": "in_progress", "incomplete_details": None, "usage": None}
        return {**self._head, **unfinished, "output": output}

    def _item(self, block: Block, done: bool) -> Json:
        status = "in_progress" if not done else "incomplete" if block.is_cut else "completed"
        item = {"id": _id(block), "status": status}
        content = [_part(block)] if done and block.kind != "call" else []
        if block.kind == "thinking":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        kind, name, namespace = self._callees[block.name]
        item["call_id"] = f"call_{block.id}"
        if kind == "tool_search":
            arguments = block.arguments or {}
            return {
                "type": "tool_search_call",
                **item,
                "execution": "client",
                "arguments": arguments,
            }
        item |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            return {"type": "custom_tool_call", **item, "input": block.text}
        return {"type": "function_call", **item, "arguments": block.text}

    def _of_stream(self, block: Block, moment: str, **fields: Any) -> list[Json]:
        stream = _STREAMS.get(self._callees[block.name].type if block.name else block.kind)
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return [self._about(block, f"{stream}.{moment}", **fields)] if stream else []

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _id(block: Block) -> str:
    return _IDS[block.kind] + block.id


def _part(block: Block) -> Json:
    part = {"type": _STREAMS[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else part
