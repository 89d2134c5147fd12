"""Turns what a user asks for into a request that cannot disturb the engine."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any, cast

from specrouter.chat import reasoning
from specrouter.engine.policy import parse_speculation
from specrouter.engine.request import Request
from specrouter.errors import RequestError
from specrouter.intake.compiler import compile_grammar
from specrouter.intake.grammars import grammar_of, lark_for
from specrouter.models.pool import Pool
from specrouter.sampling.noise import key_of, uniform
from specrouter.sampling.settings import Sampling

# Text to continue, token ids to continue, or chat messages to answer.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_STOP_TOKENS = 1024
MAX_LOGPROBS = 20
MAX_BIASES = 16384

RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, 2**63),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "min_tokens": (Integral, 0, 2**31),
    "seed": (Integral, -(2**63), 2**64),
}
SAMPLING_FIELDS = frozenset(field.name for field in fields(Sampling))


def build_request(pool: Pool, prompt: Prompt, **settings: Any) -> Request:
    request = check_request(pool, prompt, **settings)
    if request.grammar:
        compile_grammar(request.grammar, pool.tokenizer)
    return request


def check_request(
    pool: Pool,
    prompt: Prompt,
    *,
    max_tokens: int | None = None,
    speculation: object = None,
    prediction: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    add_special_tokens: bool = True,
    guided_json: Mapping[str, Any] | str | None = None,
    guided_regex: str | None = None,
    guided_choice: Sequence[str] | None = None,
    grammar: tuple[str, str] | None = None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    stop: str | Sequence[str] | None = None,
    stop_token_ids: Sequence[int] = (),
    ignore_eos: bool = False,
    include_stop_str_in_output: bool = False,
    skip_special_tokens: bool = True,
    scope: str = "",
    user: str | None = None,
    **sampling: Any,
) -> Request:
    """The request, with any grammar still to compile.

    With no `max_tokens`, the answer may fill the context.
    `grammar` is the field to blame for it, and Lark that defines the rule `answer`.
    """
    vocabulary = pool.source.architecture.vocabulary
    if isinstance(prompt, str):
        prompt = pool.tokenizer.encode(prompt, pool.context, add_special_tokens)
    prompt = _encode(pool, prompt, chat_template_kwargs, tools)
    if not prompt:
        raise RequestError("the prompt is empty", "prompt")
    if max_tokens is not None:
        _check_number("max_tokens", max_tokens, Integral, 0, 2**63)
    if len(prompt) + (1 if max_tokens is None else max_tokens) > pool.context:
        size = f"over {pool.context}" if len(prompt) > pool.context else len(prompt)
        raise RequestError(
            f"the prompt has {size} tokens and the answer needs "
            f"{1 if max_tokens is None else max_tokens}, but the context holds {pool.context}; "
            "shorten the prompt or lower max_tokens",
            "prompt",
            "context_length_exceeded",
        )
    if len(stop_token_ids) > MAX_STOP_TOKENS:
        raise RequestError(f"stop_token_ids takes at most {MAX_STOP_TOKENS}", "stop_token_ids")
    for param, tokens in (("prompt", prompt), ("stop_token_ids", stop_token_ids)):
        check_tokens(param, tokens, vocabulary)
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if len(stops) > MAX_STOPS or any(
        not isinstance(s, str) or len(s) > MAX_STOP_LENGTH for s in stops
    ):
        limit = f"at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters"
        raise RequestError(f"stop takes {limit}", "stop")
    for param, count in (("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs)):
        if count is not None:
            _check_number(param, count, Integral, 0, MAX_LOGPROBS)
    guided = {
        "guided_json": guided_json,
        "guided_regex": guided_regex,
        "guided_choice": guided_choice,
    }
    grammars = [(p, f"answer: {lark_for(p, v)}") for p, v in guided.items() if v is not None]
    grammars += filter(None, [grammar])
    if len(grammars) > 1:
        raise RequestError(f"give only one of {' and '.join(dict(grammars))}", grammars[0][0])
    # Nothing can follow the end of a grammar, so that end is never ignored.
    endless = ignore_eos and not grammars
    end_tokens = frozenset(stop_token_ids) | (frozenset() if endless else pool.source.end_tokens)
    if len(end_tokens) >= vocabulary:
        raise RequestError("stop_token_ids leaves no token to generate", "stop_token_ids")
    return Request(
        prompt=[int(token) for token in prompt],
        max_tokens=pool.context - len(prompt) if max_tokens is None else max_tokens,
        sampling=_build_sampling(sampling, vocabulary),
        end_tokens=end_tokens,
        speculation=None if speculation is None else parse_speculation(speculation, pool),
        prediction=pool.tokenizer.encode(prediction or "", pool.context, False, "prediction"),
        stop=tuple(filter(None, stops)),
        include_stop_str_in_output=include_stop_str_in_output,
        skip_special_tokens=skip_special_tokens,
        grammar=next(
            (
                grammar_of(pool, lark, p, reasoning.is_open(pool.tokenizer, prompt))
                for p, lark in grammars
            ),
            None,
        ),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        scope=scope,
        ticket=uniform(key_of("user", ascii(user))) if user else secrets.randbits(53) / 2**53,
    )


def _encode(
    pool: Pool,
    prompt: Prompt,
    variables: Mapping[str, Any] | None,
    tools: Sequence[Mapping[str, Any]] | None,
) -> list[int]:
    if len(prompt) and isinstance(prompt[0], Mapping):
        messages = cast(Sequence[Mapping[str, Any]], prompt)
        return pool.tokenizer.encode_chat(messages, variables, tools, pool.context)
    return list(cast(Sequence[int], prompt))


def _build_sampling(settings: dict[str, Any], vocabulary: int) -> Sampling:
    for name in settings.keys() - SAMPLING_FIELDS:
        raise RequestError(f"there is no setting named {name}", name)
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given.keys() & RANGES.keys():
        _check_number(name, given[name], *RANGES[name])
        given[name] = (float if RANGES[name][0] is Real else int)(given[name])
    sampling = Sampling(**given)
    if len(sampling.logit_bias) > MAX_BIASES:
        raise RequestError(f"logit_bias takes at most {MAX_BIASES} tokens", "logit_bias")
    check_tokens("logit_bias", list(sampling.logit_bias), vocabulary)
    for bias in sampling.logit_bias.values():
        _check_number("logit_bias", bias, Real, -100, 100)
    return replace(sampling, seed=secrets.randbits(63)) if sampling.seed is None else sampling


def _check_number(param: str, value: Any, kind: type, least: float, most: float) -> None:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= number <= most:
        noun = "a whole number" if kind is Integral else "a number"
        raise RequestError(f"{param} must be {noun} from {least} to {most}", param)


def check_tokens(param: str, tokens: Sequence[Any], vocabulary: int) -> None:
    if not all(isinstance(t, int | Integral) and 0 <= int(t) < vocabulary for t in tokens):
        raise RequestError(f"{param} must hold token ids from 0 to {vocabulary - 1}", param)
