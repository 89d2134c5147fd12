"""Turns the body of a completion or a chat into the engine's requests."""

import json
import secrets
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specrouter.chat.conversation import Conversation
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.intake.checks import SAMPLING_FIELDS, Prompt, check_request
from specrouter.models.pool import Pool
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.json_schema import lark_for_schema
from specrouter.server.apis.openai.schemas import (
    MAX_CHOICES,
    MAX_LOGPROB_ENTRIES,
    Body,
    ChatBody,
    CompletionBody,
    GenerationBody,
    Message,
    joined,
)

_PASSED_ON = {
    *SAMPLING_FIELDS,
    "max_tokens",
    "speculation",
    "user",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "guided_json",
    "guided_regex",
    "guided_choice",
}
# Known fields that a route does not honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "prompt_logprobs": (),
    "top_logprobs": (0,),
    "echo": (),
    "suffix": ("",),
    "best_of": (1,),
    "tools": ([],),
    "functions": ([],),
    "guided_grammar": (),
    "structured_outputs": (),
    "chat_template": (),
    "continue_final_message": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (),
    "audio": (),
    "add_generation_prompt": (True,),
}


def refuse_unsupported(body: Body) -> None:
    for key, value in (body.model_extra or {}).items():
        harmless = value is False and key != "add_generation_prompt"
        if key in _UNSUPPORTED and not harmless and value not in _UNSUPPORTED[key]:
            raise RequestError(f"{key} is not supported here; leave it out", key)


def requests_of(
    body: CompletionBody | ChatBody, pool: Pool, scope: str, name: str
) -> list[Request]:
    """One for each choice, prompt by prompt."""
    refuse_unsupported(body)
    settings = {k: v for k, v in vars(body).items() if k in _PASSED_ON and v is not None}
    settings["prediction"] = body.prediction and joined(body.prediction.content, "")
    if answer := _format_rule(body):
        settings["grammar"] = "response_format", f"answer: {answer}"
    if isinstance(body, ChatBody):
        prompts = [_chat(body, pool, answer, settings)]
    else:
        prompts = prompts_of(body)
        settings["add_special_tokens"] = body.add_special_tokens
        settings["logprobs"] = body.logprobs
        settings["prompt_logprobs"] = body.logprobs if body.echo else None
    built, echoed = list[Request](), 0
    for prompt in prompts:
        built.append(request := check_request(pool, prompt, scope=scope, **settings))
        if request.prompt_logprobs is not None:
            echoed += len(request.prompt) * body.n * (1 + request.prompt_logprobs)
        if echoed > MAX_LOGPROB_ENTRIES:
            limit = f"echoed tokens × n × (1 + logprobs) must be at most {MAX_LOGPROB_ENTRIES}"
            raise RequestError(limit, "logprobs")
    family = secrets.token_hex(16) if len(built) * body.n > 1 else None
    common: dict[str, Any] = {"family": family, "name": name, "ticket": built[0].ticket}
    grammars = {request.grammar: request.grammar for request in built}  # Each is compiled once.
    return [
        replace(request, choice=choice, grammar=grammars[request.grammar], **common)
        for request in built
        for choice in range(body.n)
    ]


def count_choices(body: CompletionBody | ChatBody) -> int:
    count = body.n * (1 if isinstance(body, ChatBody) else len(prompts_of(body)))
    if count > MAX_CHOICES:
        raise RequestError(f"prompts × n must be at most {MAX_CHOICES}", "n")
    return count


def prompts_of(body: CompletionBody) -> list[Prompt]:
    prompt: Any = body.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [prompt] if is_one else list(prompt)


def for_template(message: Message) -> dict[str, Any]:
    """Templates expect plain text, and a call's arguments as an object."""
    role = "system" if message.role == "developer" else message.role
    plain = {**(message.model_extra or {}), "role": role, "content": joined(message.content, "\n")}
    for call in (call.model_dump() for call in message.tool_calls):
        with suppress(TypeError, ValueError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        plain.setdefault("tool_calls", []).append(call)
    return plain


def conversation_of(body: ChatBody, tokenizer: Tokenizer) -> Conversation:
    choice = body.tool_choice
    allowed = tools = [t.model_dump(exclude_none=True) for t in body.tools if choice != "none"]
    if not isinstance(choice, str):
        allowed = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
    if not allowed and choice not in ("none", "auto"):
        raise RequestError("tool_choice needs its function in tools", "tool_choice")
    messages = list(map(for_template, body.messages))
    several = body.parallel_tool_calls and isinstance(choice, str)
    return Conversation(tokenizer, messages, body.chat_template_kwargs, tools, allowed, several)


def _chat(body: ChatBody, pool: Pool, answer: str | None, settings: dict[str, Any]) -> Prompt:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    settings["logprobs"] = body.top_logprobs if body.logprobs else None
    if body.max_completion_tokens is not None:
        settings["max_tokens"] = body.max_completion_tokens
    conversation = conversation_of(body, pool.tokenizer)
    if conversation.callable and (answer or body.tool_choice != "auto"):
        either = f" | {answer}" if body.tool_choice == "auto" else ""
        settings["grammar"] = "tools", f"answer: calls{either}\n{conversation.calls_in_lark()}"
    return conversation.prompt(pool.context)


def _format_rule(body: GenerationBody) -> str | None:
    wish = body.response_format
    if wish is None or wish.type == "text":
        return None
    if wish.type == "json_object":
        return lark_for_schema({"type": "object"}, "response_format")
    if wish.json_schema is None:
        raise RequestError("response_format needs json_schema.schema", "response_format")
    return lark_for_schema(wish.json_schema.schema_, "response_format")
