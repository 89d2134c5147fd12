"""Turns what a user asks for into a request that cannot disturb the engine."""

import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

from specrouter.chat.conversation import Conversation
from specrouter.chat.turn import Turn
from specrouter.engine.policy import parse_speculation
from specrouter.engine.request import Request
from specrouter.engine.text import with_stand_ins
from specrouter.errors import RequestError
from specrouter.intake.compiler import compile_grammar
from specrouter.intake.grammars import Kind, Shape, grammar_of
from specrouter.intake.sampling import build_sampling, check_number, check_tokens
from specrouter.intake.tools import ToolChoice, read_tools
from specrouter.models.pool import Pool
from specrouter.sampling.noise import key_of, uniform

# Text to continue, token ids to continue, or chat messages to answer.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_STOP_TOKENS = 1024
MAX_LOGPROBS = 20

NO_LIMIT = -1  # As `max_tokens`.
GUIDED: dict[str, Kind] = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


def build_request(pool: Pool, prompt: Prompt, **settings: Any) -> Request:
    """From the library's arguments, ready to run."""
    return request_and_turn(pool, prompt, None, **settings)[0]


def request_and_turn(
    pool: Pool,
    prompt: Prompt,
    abandoned: threading.Event | None,
    /,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: ToolChoice | None = None,
    parallel_tool_calls: bool = True,
    reasoning_effort: str | None = None,
    continue_final_message: bool = False,
    **settings: Any,
) -> tuple[Request, Turn | None]:
    """A chat also has a turn, which reads its answer. Setting `abandoned` stops any compiling."""
    shown, calling = read_tools(tools, tool_choice, parallel_tool_calls)
    turn = None
    if len(prompt) and isinstance(prompt[0], Mapping):
        turn = Conversation(
            messages=prompt,
            variables=chat_template_kwargs,
            tools=shown,
            calling=calling,
            effort=reasoning_effort,
            continues=continue_final_message,
        ).turn(pool.tokenizer, pool.context)
    elif calling.required:
        raise RequestError("tool_choice needs a prompt of chat messages", "tool_choice")
    given = ((name, kind, settings.pop(name, None)) for name, kind in GUIDED.items())
    shapes = [Shape(*each) for each in given if each[-1] is not None]
    request = check_request(pool, turn or prompt, shapes=shapes, **settings)
    if request.grammar:
        compile_grammar(request.grammar, pool.tokenizer, abandoned)
    if shown and not turn:
        warning = "tools: they are left out, because the prompt is not chat messages"
        request = replace(request, warnings=(*request.warnings, warning))
    return request, turn


def check_request(
    pool: Pool,
    prompt: Prompt | Turn,
    *,
    max_tokens: int | None = None,
    ceiling: int | None = None,
    speculation: object = None,
    prediction: str | None = None,
    add_special_tokens: bool = True,
    shapes: Sequence[Shape] = (),
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] = (),
    ends: Sequence[str] = (),
    ignore_eos: bool = False,
    include_stop_str_in_output: bool = False,
    skip_special_tokens: bool = True,
    scope: str = "",
    client: str = "",
    name: str = "",
    user: str | None = None,
    defaults: Mapping[str, float] | None = None,
    **sampling: Any,
) -> Request:
    """The request, with any grammar still to compile.

    The context must have room for `max_tokens`. With none, the answer may fill the context, up to
    any `ceiling`. `ends` are markers that end this answer as the model's own do, if it has them.
    """
    tokenizer, vocabulary = pool.tokenizer, pool.source.architecture.vocabulary
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt, pool.context, add_special_tokens)
    chat = prompt if isinstance(prompt, Turn) else None
    tokens = chat.prompt if chat else list(cast(Sequence[int], prompt))
    max_tokens = _room(pool, len(tokens), max_tokens, ceiling)
    if len(stop_token_ids) > MAX_STOP_TOKENS:
        raise RequestError(f"stop_token_ids takes at most {MAX_STOP_TOKENS}", "stop_token_ids")
    for param, ids in (("prompt", tokens), ("stop_token_ids", stop_token_ids)):
        check_tokens(param, ids, vocabulary)
    tokens = [int(token) for token in tokens]
    for param, count in (("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs)):
        if count is not None:
            check_number(param, count, Integral, 0, MAX_LOGPROBS)

    stops, shown = _stops(stop), chat.shown_tokens if chat else frozenset()
    skipped = tokenizer.specials_in("\0".join(stops)) - shown if skip_special_tokens else ()
    stops, stand_ins = with_stand_ins(tokenizer, stops, skipped)
    grammar, warnings = grammar_of(pool, chat or Turn.after(tokenizer, tokens), shapes)
    end_markers = chat.format.ends if chat else ends
    ending = pool.source.end_tokens | {
        i for i in map(tokenizer.id_of, end_markers) if i is not None
    }
    # Nothing can follow the end of a grammar, so that end is never ignored.
    end_tokens = frozenset(stop_token_ids) | (frozenset() if ignore_eos and not grammar else ending)
    if len(end_tokens) >= vocabulary:
        raise RequestError("stop_token_ids leaves no token to generate", "stop_token_ids")
    return Request(
        prompt=tokens,
        max_tokens=max_tokens,
        sampling=build_sampling(
            sampling, defaults or {}, vocabulary, pool.source.suppressed_tokens
        ),
        end_tokens=end_tokens,
        speculation=None if speculation is None else parse_speculation(speculation, pool),
        prediction=tokenizer.encode(prediction or "", pool.context, False, "prediction"),
        stop=stops,
        stand_ins=stand_ins,
        answer_finder=chat.answer_finder if chat else None,
        include_stop_str_in_output=include_stop_str_in_output,
        skip_special_tokens=skip_special_tokens,
        shown_tokens=shown,
        grammar=grammar,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        scope=scope,
        client=client,
        name=name,
        ticket=uniform(key_of("user", ascii(user))) if user else secrets.randbits(53) / 2**53,
        warnings=(*(chat.warnings if chat else ()), *warnings),
    )


def _room(pool: Pool, prompt: int, max_tokens: int | None, ceiling: int | None) -> int:
    """The most tokens that the answer may have."""
    if not prompt:
        raise RequestError("the prompt is empty", "prompt")
    if max_tokens is not None:
        check_number("max_tokens", max_tokens, Integral, NO_LIMIT, 2**63)
    needed = 1 if max_tokens is None or max_tokens == NO_LIMIT else max_tokens
    if needed > (left := pool.context - prompt):
        size = f"over {pool.context}" if left < 0 else prompt
        raise RequestError(
            f"the prompt has {size} tokens and the answer needs {needed}, but the context holds "
            f"{pool.context}; shorten the prompt{' or lower max_tokens' * (needed > 1)}",
            "prompt",
            "context_length_exceeded",
        )
    return min(most for most in (left, max_tokens, ceiling) if most is not None and most >= 0)


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if len(stops) > MAX_STOPS or any(
        not isinstance(s, str) or len(s) > MAX_STOP_LENGTH for s in stops
    ):
        limit = f"at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters"
        raise RequestError(f"stop takes {limit}", "stop")
    return tuple(filter(None, stops))
