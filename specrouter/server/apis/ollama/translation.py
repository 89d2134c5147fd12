"""Turns the body of `/api/chat` or `/api/generate` into a request, and the reply to it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from specrouter.chat.turn import Turn
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.intake import infill
from specrouter.intake.checks import Prompt
from specrouter.intake.grammars import Shape
from specrouter.server.apis.conversations import Part
from specrouter.server.apis.ollama.replies import OllamaReply
from specrouter.server.apis.ollama.schemas import (
    OllamaBody,
    OllamaChatBody,
    OllamaGenerateBody,
    OllamaMessage,
)
from specrouter.server.apis.openai.schemas import Message
from specrouter.server.apis.openai.translation import conversation_of
from specrouter.server.apis.service import Order

_KEPT_SHARE = (
    0.75  # Of the context, once a conversation has outgrown it. The rest is for the answer.
)


def prepare_chat(
    body: OllamaChatBody, order: Order, arrived: float
) -> tuple[list[Request], OllamaReply]:
    messages = list(map(_as_openai, body.messages))
    turn = _turn(body, messages, order)
    if len(turn.prompt) >= order.pool.context and body.truncate:
        turn = _latest_turns(body, messages, order) or turn
    return _prepared(body, order, turn, arrived)


def prepare_generate(
    body: OllamaGenerateBody, order: Order, arrived: float
) -> tuple[list[Request], OllamaReply]:
    pool = order.pool
    if body.template:
        message = "template is not supported here; write the whole prompt, and set raw"
        raise RequestError(message, "template")
    if body.images:
        raise RequestError("this server reads only text; leave out images", "images")
    if body.raw and (body.system or body.context):
        raise RequestError("raw takes neither system nor context", "raw")
    if body.suffix:
        gap = infill.Gap(body.prompt, body.suffix)
        prompt = infill.encode_gap(pool.tokenizer, gap, pool.context, True, "suffix")
        return _prepared(body, order, prompt, arrived, infill.ENDS)
    if body.raw or not pool.tokenizer.can_chat:
        text = "\n\n".join(filter(None, [body.system, body.prompt]))
        tokens = pool.tokenizer.encode(text, pool.context, not body.context)
        return _prepared(body, order, _after_context(body, tokens, order), arrived)
    said = (("system", body.system), ("user", body.prompt))
    messages = [Message.model_validate({"role": r, "content": text}) for r, text in said if text]
    turn = _turn(body, messages, order)
    begins_again = body.context[:1] == turn.prompt[:1] == [pool.source.tokenizer.bos_token_id]
    prompt = _after_context(body, turn.prompt[begins_again:], order)
    return _prepared(body, order, replace(turn, prompt=prompt), arrived)


def _after_context(body: OllamaGenerateBody, tokens: list[int], order: Order) -> list[int]:
    """A context that has outgrown the model's keeps its first token, and its latest."""
    earlier, size = body.context, order.pool.context
    if len(earlier) + len(tokens) >= size and body.truncate:
        room = max(0, int(_KEPT_SHARE * size) - len(tokens))
        earlier = earlier[:1] + earlier[max(1, len(earlier) - room) :]
    return earlier + tokens


def _prepared(
    body: OllamaBody, order: Order, prompt: Prompt | Turn, arrived: float, ends: Sequence[str] = ()
) -> tuple[list[Request], OllamaReply]:
    schema = {"type": "object"} if body.format == "json" else body.format
    shapes = [Shape("format", "json", schema, or_calls=True)] if schema else []
    logprobs = body.top_logprobs if body.logprobs else None
    request = order.request(prompt, shapes, logprobs=logprobs, ends=ends)
    wanted, context = body.options.get("num_ctx"), order.pool.context
    short = isinstance(wanted, int) and wanted > context
    warnings = [f"num_ctx: this model's context is {context} tokens"] * short
    turn = prompt if isinstance(prompt, Turn) else None
    return [request], OllamaReply(body, order, request, turn, warnings, arrived)


def _turn(body: OllamaBody, messages: list[Message], order: Order) -> Turn:
    conversation, think = conversation_of(body, messages), body.think
    if messages[-1].role == "assistant" and not messages[-1].tool_calls:
        conversation = replace(conversation, continues=True)
    if isinstance(think, str):
        return order.turn(replace(conversation, effort=think))
    return order.turn(conversation if think is None else replace(conversation, think=think))


def _latest_turns(body: OllamaBody, messages: list[Message], order: Order) -> Turn | None:
    """Ollama's clients send a whole conversation for ever, and count on losing its beginning."""

    asked = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)

    def turn_from(start: int) -> Turn:
        kept = [m for i, m in enumerate(messages[:start]) if m.role == "system" or i == asked]
        return _turn(body, kept + messages[start:], order)

    # After the user's last message, an agent's loop of calls is cut between two of those.
    starts = [i for i, m in enumerate(messages) if m.role == ("assistant" if i > asked else "user")]
    if not (starts := starts[1:]):
        return None
    most = _KEPT_SHARE * order.pool.context
    start = starts[bisect_left(starts[:-1], True, key=lambda i: len(turn_from(i).prompt) <= most)]
    turn = turn_from(start)
    warning = f"messages: the context is full, so turns before number {start} were left out"
    return replace(turn, warnings=(*turn.warnings, warning))


def _as_openai(message: OllamaMessage) -> Message:
    fields = message.model_dump(exclude={"images", "tool_name", "thinking"}, exclude_none=True)
    fields |= {"name": message.tool_name or None, "reasoning_content": message.thinking or None}
    if message.images and isinstance(message.content, str):
        fields["content"] = [Part(type="image"), Part(type="text", text=message.content)]
    valid = Message.model_validate(fields | {"role": "user"})
    return valid.model_copy(update={"role": message.role})
