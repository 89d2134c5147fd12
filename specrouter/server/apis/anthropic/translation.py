"""Turns a Messages body into a conversation, and into the engine's request."""

from specrouter.chat.conversation import Conversation
from specrouter.chat.formats.format import Message, Messages
from specrouter.chat.turn import Turn
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.server.apis import conversations
from specrouter.server.apis.anthropic.replies import MessageReply
from specrouter.server.apis.anthropic.schemas import (
    BlockMessage,
    CountBody,
    MessagesBody,
    ToolChangeBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from specrouter.server.apis.anthropic.signatures import with_its_thinking
from specrouter.server.apis.anthropic.tools import Tools
from specrouter.server.apis.bodies import joined
from specrouter.server.apis.conversations import Mode, Part, call_of, message_of
from specrouter.server.apis.service import Order, most_counted
from specrouter.server.apis.spellings import shapes_of

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_NOTES = ("<system-reminder>", "Tool loaded.")  # How Claude Code's notes to the model begin.


def prepare_message(body: MessagesBody, order: Order) -> tuple[list[Request], MessageReply]:
    conversation = conversation_of(body)
    turn = order.turn(conversation)
    _check_room(conversation, turn, order)
    shapes = shapes_of(body.output_config.format, "output_config.format")
    shapes += shapes_of(body.output_format, "output_format")
    request = order.request(turn, shapes, user=body.user or body.metadata.user_id)
    # Anthropic's clients send these unasked, so they are named and not refused.
    warnings = []
    if body.thinking and (body.thinking.budget_tokens or request.max_tokens) < request.max_tokens:
        warnings.append("thinking.budget_tokens is not enforced: only max_tokens ends the thinking")
    if (body.model_extra or {}).get("context_management"):
        warnings.append("context_management: the messages are never edited here")
    return [request], MessageReply(body, order.model, request, turn.parser(), warnings)


def conversation_of(body: CountBody) -> Conversation:
    tools, effort = Tools(body), body.output_config.effort
    messages = [message_of("system", system)] if (system := joined(body.system)) else []
    for message in body.messages:
        effort = message.output_config.effort or effort
        if message.content or message.role != "system":
            messages += _turns(message, tools)
    if not messages:
        raise RequestError("messages are empty", "messages")
    choice, last = body.tool_choice, messages[-1]
    return conversations.conversation_of(
        body,
        messages,
        tools.listed,
        _MODES[choice.type],
        deferred=list(tools.deferred.values()),
        warnings=tools.warnings,
        only=[choice.name] if choice.type == "tool" else None,
        several=choice.type != "tool" and not choice.disable_parallel_tool_use,
        effort=effort,
        think=body.thinking.type != "disabled" if body.thinking else None,
        continues=last["role"] == "assistant" and not last.get("tool_calls"),
    )


def _check_room(conversation: Conversation, turn: Turn, order: Order) -> None:
    """Claude Code compacts only on these words, and reads from them how much it must drop."""
    if len(turn.prompt) >= (context := order.pool.context):
        size = len(conversation.turn(turn.tokenizer, most_counted(order.pool)).prompt)
        message = f"prompt is too long: {size} tokens > {min(context, size - 1)} maximum"
        raise RequestError(message, "messages", "context_length_exceeded")


def _turns(message: BlockMessage, tools: Tools) -> Messages:
    """Results are blocks of a user's message here, and turns of their own in a template."""
    if isinstance(message.content, str):
        return [message_of(message.role, message.content)]
    results, calls, parts = Messages(), [], list[Part]()
    for block in message.content:
        match block:
            case ToolResultBlock():
                results.append(_result(block, tools))
            case ToolUseBlock():
                calls.append(call_of(block.id, block.name, block.input))
            case ToolChangeBlock():
                parts.append(tools.in_words(block))
            case Part():
                parts.append(with_its_thinking(block))
    turn = message_of(message.role, parts) | {"tool_calls": calls}
    if not results or calls or not all(part.words.startswith(_NOTES) for part in parts):
        return [*results, turn]
    # As a user's turn, notes would end the loop of calls, whose thinking a template then drops.
    results[-1]["content"] += f"\n\n{turn['content']}" if parts else ""
    return results


def _result(block: ToolResultBlock, tools: Tools) -> Message:
    content = block.content
    parts = (
        content
        if isinstance(content, str)
        else [part if isinstance(part, Part) else tools.in_words(part) for part in content]
    )
    result = message_of("tool", parts) | {"tool_call_id": block.tool_use_id}
    if block.is_error and not result["content"].lower().startswith("error"):
        result["content"] = "Error: " + result["content"]
    return result
