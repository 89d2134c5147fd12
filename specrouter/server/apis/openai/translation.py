"""Turns the body of a completion or a chat into the engine's requests, and the reply to them."""

import secrets
from dataclasses import replace
from itertools import pairwise
from typing import Any

from specrouter.chat.conversation import Conversation
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.intake import infill
from specrouter.intake.checks import Prompt
from specrouter.server.apis import conversations
from specrouter.server.apis.conversations import FunctionTool, Mode, Part, call_of, message_of
from specrouter.server.apis.openai.choices import ChatChoice, Choice, TextChoice
from specrouter.server.apis.openai.replies import OpenAiReply
from specrouter.server.apis.openai.schemas import (
    MAX_CHOICES,
    MAX_LOGPROB_ENTRIES,
    ChatBody,
    CompletionBody,
    Message,
    Tool,
    ToolsBody,
    ToolSubset,
)
from specrouter.server.apis.service import Order

_MEDIA_OF_RESULT = "Attached media from tool result:"  # opencode begins a user's message so.


def prepare_completion(body: CompletionBody, order: Order) -> tuple[list[Request], OpenAiReply]:
    """There is a request for each choice, prompt by prompt."""
    tokenizer, echoed = order.pool.tokenizer, 0
    built, echoes = list[Request](), list[str | None]()
    for prompt in _prompts(body):
        request = order.request(
            _with_suffix(body, prompt, order) if body.suffix else prompt,
            ends=infill.ENDS if body.suffix else (),
            add_special_tokens=body.add_special_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        if request.prompt_logprobs is not None:
            echoed += len(request.prompt) * body.n * (1 + request.prompt_logprobs)
        if echoed > MAX_LOGPROB_ENTRIES:
            limit = f"echoed tokens × n × (1 + logprobs) must be at most {MAX_LOGPROB_ENTRIES}"
            raise RequestError(limit, "logprobs")
        echo = None
        if body.echo:
            echo = prompt if isinstance(prompt, str) else tokenizer.decode(request.prompt, False)
        built.append(request)
        echoes += [echo] * body.n
    requests = _choices_of(built, body.n)
    choices: list[Choice] = [
        TextChoice(tokenizer, *pair) for pair in zip(requests, echoes, strict=True)
    ]
    return requests, OpenAiReply(body, order.model, requests, choices)


def prepare_chat(body: ChatBody, order: Order) -> tuple[list[Request], OpenAiReply]:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    turn = order.turn(conversation_of(body, body.messages))
    request = order.request(turn, logprobs=body.top_logprobs if body.logprobs else None)
    requests = _choices_of([request], body.n)
    choices: list[Choice] = [ChatChoice(turn.tokenizer, body, turn.parser()) for _ in requests]
    return requests, OpenAiReply(body, order.model, requests, choices)


def count_choices(body: CompletionBody) -> int:
    if (count := body.n * len(_prompts(body))) > MAX_CHOICES:
        raise RequestError(f"prompts × n must be at most {MAX_CHOICES}", "n")
    return count


def conversation_of(body: ToolsBody, messages: list[Message]) -> Conversation:
    functions = [*(tool.function for tool in body.tools), *body.functions]
    several, only = body.parallel_tool_calls and not body.functions, None
    mode: Mode
    match body.function_call or body.tool_choice:
        case Tool(function=FunctionTool(name=name)) | FunctionTool(name=name):
            mode, only, several = "required", [name], False
        case ToolSubset(allowed_tools=subset):
            mode, only = subset.mode, [tool.function.name for tool in subset.tools]
        case other:
            mode = other
    plain = list(map(_plain, _with_media_in_results(messages)))
    return conversations.conversation_of(body, plain, functions, mode, only=only, several=several)


def _with_media_in_results(messages: list[Message]) -> list[Message]:
    """As a user's turn, media would end the loop of calls, whose thinking a template drops."""
    kept = messages[:1]
    for previous, message in pairwise(messages):
        follows_result = (previous.role, message.role) == ("tool", "user")
        if follows_result and (parts := _parts(message)) and parts[0].words == _MEDIA_OF_RESULT:
            kept[-1] = previous.model_copy(update={"content": _parts(previous) + parts})
        else:
            kept.append(message)
    return kept


def _parts(message: Message) -> list[Part]:
    content = message.content
    return [Part(type="text", text=content)] if isinstance(content, str) else content


def _plain(message: Message) -> dict[str, Any]:
    """Fields that are not ours, such as `name`, are for the template."""
    calls = [
        call_of(str(c.id or ""), c.function.name, c.function.arguments) for c in message.tool_calls
    ]
    if message.function_call and not calls:
        calls = [call_of(None, message.function_call.name, message.function_call.arguments)]
    plain = message_of(message.role, message.content or message.refusal)
    return {**(message.model_extra or {}), **plain, "tool_calls": calls}


def _prompts(body: CompletionBody) -> list[Prompt]:
    prompt: Any = body.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [prompt] if is_one else list(prompt)


def _with_suffix(body: CompletionBody, prompt: Prompt, order: Order) -> list[int]:
    if body.echo or not isinstance(prompt, str):
        raise RequestError("suffix needs a prompt that is text, and no echo", "suffix")
    gap, pool = infill.Gap(prompt, body.suffix), order.pool
    return infill.encode_gap(pool.tokenizer, gap, pool.context, body.add_special_tokens, "suffix")


def _choices_of(built: list[Request], n: int) -> list[Request]:
    family = secrets.token_hex(16) if len(built) * n > 1 else None
    common: dict[str, Any] = {"family": family, "ticket": built[0].ticket}
    grammars = {request.grammar: request.grammar for request in built}  # Each is compiled once.
    return [
        replace(request, choice=choice, grammar=grammars[request.grammar], **common)
        for request in built
        for choice in range(n)
    ]
