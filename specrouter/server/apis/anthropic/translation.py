"""Turns a Messages body into a conversation, and into the engine's request."""

from specrouter.chat.conversation import Conversation
from specrouter.chat.formats.format import Messages
from specrouter.engine.request import Request
from specrouter.server.apis import conversations
from specrouter.server.apis.anthropic.replies import MessageReply
from specrouter.server.apis.anthropic.schemas import (
    BlockMessage,
    CountBody,
    MessagesBody,
    ToolResultBlock,
    ToolUseBlock,
)
from specrouter.server.apis.bodies import joined
from specrouter.server.apis.conversations import FunctionTool, Mode, Part, call_of, message_of
from specrouter.server.apis.service import Order
from specrouter.server.apis.spellings import shapes_of

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def prepare_message(body: MessagesBody, order: Order) -> tuple[list[Request], MessageReply]:
    turn = order.turn(conversation_of(body))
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
    messages = [message_of("system", system)] if (system := joined(body.system)) else []
    messages += (turn for message in body.messages for turn in _turns(message))
    functions = [
        FunctionTool(
            name=t.name, description=t.description, parameters=t.input_schema, strict=t.strict
        )
        for t in body.tools
    ]
    choice, last = body.tool_choice, messages[-1]
    return conversations.conversation_of(
        body,
        messages,
        functions,
        _MODES[choice.type],
        only=[choice.name] if choice.type == "tool" else None,
        several=choice.type != "tool" and not choice.disable_parallel_tool_use,
        effort=body.output_config.effort,
        think=body.thinking.type != "disabled" if body.thinking else None,
        continues=last["role"] == "assistant" and not last.get("tool_calls"),
    )


def _turns(message: BlockMessage) -> Messages:
    """Results are blocks of a user's message here, and turns of their own in a template."""
    if isinstance(blocks := message.content, str):
        return [message_of(message.role, blocks)]
    results = [_result(block) for block in blocks if isinstance(block, ToolResultBlock)]
    calls = [call_of(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)]
    own = message_of(message.role, [block for block in blocks if isinstance(block, Part)])
    return (
        results
        if results and len(results) == len(blocks)
        else [*results, own | {"tool_calls": calls}]
    )


def _result(block: ToolResultBlock) -> dict[str, str]:
    text = joined(block.content)
    unmarked = block.is_error and not text.lower().startswith("error")
    return {
        "role": "tool",
        "tool_call_id": block.tool_use_id,
        "content": "Error: " * unmarked + text,
    }
