"""Turns a Responses body into a conversation, and into the engine's request."""

from typing import NoReturn

from specrouter.chat.conversation import Conversation
from specrouter.chat.formats.format import Messages
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.server.apis import conversations
from specrouter.server.apis.conversations import Mode, call_of, message_of
from specrouter.server.apis.responses.replies import ResponsesReply
from specrouter.server.apis.responses.schemas import (
    CallItem,
    FlatSubset,
    FlatTool,
    InputBody,
    Item,
    MessageItem,
    ReasoningItem,
    ResponsesBody,
    ResultItem,
)
from specrouter.server.apis.service import Order
from specrouter.server.apis.spellings import refuse_unsupported, shapes_of

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_NOTED = {
    "store": "store: nothing is stored here",
    "context_management": "context_management: the input is never compacted here",
}


def prepare_response(body: ResponsesBody, order: Order) -> tuple[list[Request], ResponsesReply]:
    refuse_unsupported(body.text)
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include: logprobs come only with chat and completions", "include")
    turn = order.turn(conversation_of(body))
    request = order.request(turn, shapes_of(body.text.format, "text.format"))
    warnings = [note for key, note in _NOTED.items() if (body.model_extra or {}).get(key)]
    return [request], ResponsesReply(body, order.model, request, turn.parser(), warnings)


def conversation_of(body: InputBody) -> Conversation:
    for key in filter((body.model_extra or {}).get, _STORED):
        refuse_stored(key)
    given = body.input
    items = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
    messages = [message_of("system", body.instructions)] if body.instructions else []
    for item in items:
        _add(messages, item)
    if not messages:
        raise RequestError("input is empty", "input")
    mode: Mode
    only, several = None, body.parallel_tool_calls
    match body.tool_choice:
        case FlatTool(name=name):
            mode, only, several = "required", [name], False
        case FlatSubset(mode=mode, tools=tools):
            only = [tool.name for tool in tools]
        case other:
            mode = other
    last = items[-1] if items else None
    cut = isinstance(last, MessageItem) and last.role == "assistant" and last.status != "completed"
    functions = [tool.function for tool in body.tools]
    return conversations.conversation_of(
        body, messages, functions, mode, only=only, several=several, continues=cut
    )


def refuse_stored(param: str | None) -> NoReturn:
    message = "this server stores nothing; send the whole conversation as input"
    raise RequestError(f"{param} needs stored state, and {message}" if param else message, param)


def _add(messages: Messages, item: Item) -> None:
    """An assistant's thinking, text and calls are items of their own, but make one turn."""
    match item:
        case MessageItem(role=role, content=content):
            own = message_of(role, content)
        case ReasoningItem():
            own = message_of("assistant", item.content or item.summary)
        case CallItem():
            call = call_of(item.call_id, item.name, item.arguments)
            own = {"role": "assistant", "content": "", "tool_calls": [call]}
        case ResultItem():
            own = message_of("tool", item.output) | {"tool_call_id": item.call_id}
        case _:
            refuse_stored("item_reference")
    last = messages[-1] if messages else {}
    repeats = any(own.get(key) and last.get(key) for key in ("content", "reasoning_content"))
    if own["role"] == last.get("role") == "assistant" and (not repeats or "tool_calls" in last):
        for key in own.keys() - {"role"}:
            last[key] = last[key] + own[key] if key in last else own[key]
    else:
        messages.append(own)
