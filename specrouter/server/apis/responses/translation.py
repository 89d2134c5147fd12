"""Turns a Responses body into a conversation, and into the engine's request."""

from typing import Any, NoReturn

from specrouter.chat.conversation import Conversation
from specrouter.chat.formats.format import Message, Messages
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.server.apis import conversations
from specrouter.server.apis.conversations import Mode, call_of, message_of, warning_of
from specrouter.server.apis.responses.replies import ResponsesReply
from specrouter.server.apis.responses.schemas import (
    AgentMessageItem,
    CallItem,
    ChosenTool,
    ChosenTools,
    ConfigurationItem,
    InputBody,
    Item,
    MessageItem,
    OtherItem,
    ReasoningItem,
    ReferenceItem,
    ResponsesBody,
    ResultItem,
    SearchCallItem,
    ToolsItem,
)
from specrouter.server.apis.responses.tools import CUSTOM_INPUT, SEARCH, Tools, function_name
from specrouter.server.apis.service import Order
from specrouter.server.apis.spellings import shapes_of

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_NOTED = {
    "store": "store: nothing is stored here",
    "context_management": "context_management: the input is never compacted here",
}


def prepare_response(body: ResponsesBody, order: Order) -> tuple[list[Request], ResponsesReply]:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include: logprobs come only with chat and completions", "include")
    conversation, tools = conversation_of(body)
    turn = order.turn(conversation)
    request = order.request(turn, shapes_of(body.text.format, "text.format"))
    warnings = [note for key, note in _NOTED.items() if (body.model_extra or {}).get(key)]
    if body.text.verbosity != "medium":
        warnings.append("text.verbosity has no effect here")
    reply = ResponsesReply(body, order.model, request, turn.parser(), warnings, tools.callees)
    return [request], reply


def conversation_of(body: InputBody) -> tuple[Conversation, Tools]:
    for key in filter((body.model_extra or {}).get, _STORED):
        refuse_stored(key)
    given, tools = body.input, Tools(body.tools)
    items = [MessageItem(role="user", content=given)] if isinstance(given, str) else given
    messages = [message_of("system", body.instructions)] if body.instructions else []
    left_out = list[str]()
    for item in items:
        match item:
            case ReferenceItem():
                refuse_stored("item_reference")
            case ConfigurationItem():
                if item.reasoning.effort:
                    body.reasoning = body.reasoning.model_copy(
                        update={"effort": item.reasoning.effort}
                    )
                extra = item.model_extra or {}
                left_out += (f"{item.type}.{key}" for key in ("text", "tools") if extra.get(key))
            case OtherItem() if item is items[-1]:  # Then it is what is asked, and not history.
                raise RequestError(f"input cannot end with {item.type} here", "input")
            case OtherItem():
                left_out.append(item.type)
            case ToolsItem(type="additional_tools") if not messages[1:]:
                tools.add(item.tools)
            case _:
                _append(messages, _message(item, tools))
    if not messages:
        raise RequestError("input is empty", "input")
    mode: Mode
    only, several = None, body.parallel_tool_calls
    match body.tool_choice:
        case ChosenTool() as chosen:
            mode, only, several = "required", [tools.name_of(chosen)], False
        case ChosenTools(mode=mode) as subset:
            only = list(map(tools.name_of, subset.tools))
        case other:
            mode = other
    last = items[-1] if items else None
    cut = isinstance(last, MessageItem) and last.role == "assistant" and last.status != "completed"
    conversation = conversations.conversation_of(
        body,
        messages,
        list(tools.listed.values()),
        mode,
        deferred=list(tools.deferred.values()),
        warnings=tools.warnings + warning_of("input: these items are left out", left_out),
        only=only,
        several=several,
        continues=cut,
    )
    return conversation, tools


def refuse_stored(param: str | None) -> NoReturn:
    message = "this server stores nothing; send the whole conversation as input"
    raise RequestError(f"{param} needs stored state, and {message}" if param else message, param)


def _message(item: Item, tools: Tools) -> Message:
    match item:
        case MessageItem():
            return message_of(item.role, item.content)
        case AgentMessageItem():
            message = message_of("user", item.content)
            return message | {"content": f"From {item.author}:\n{message['content']}"}
        case ReasoningItem():
            return message_of("assistant", item.content or item.summary)
        case CallItem():
            arguments = (
                item.arguments if item.type == "function_call" else {CUSTOM_INPUT: item.input}
            )
            return _calling(item.call_id, function_name(item.name, item.namespace), arguments)
        case ResultItem():
            return message_of("tool", item.output) | {"tool_call_id": item.call_id}
        case SearchCallItem():
            return _calling(item.call_id, SEARCH, item.arguments)
        case ToolsItem(type="tool_search_output"):
            found = tools.load(item.tools) or "No tool was found."
            return message_of("tool", found) | {"tool_call_id": item.call_id}
    assert isinstance(item, ToolsItem)
    return message_of("system", tools.load(item.tools))


def _calling(call_id: str, name: str, arguments: Any) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call_of(call_id, name, arguments)]}


def _append(messages: Messages, message: Message) -> None:
    """An assistant's thinking, text and calls are items of their own, but make one turn."""
    last = messages[-1] if messages else {}
    repeats = any(message.get(key) and last.get(key) for key in ("content", "reasoning_content"))
    if message["role"] == last.get("role") == "assistant" and (not repeats or "tool_calls" in last):
        for key in message.keys() - {"role"}:
            last[key] = last[key] + message[key] if key in last else message[key]
    else:
        messages.append(message)
