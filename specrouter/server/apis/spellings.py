"""Reads a body's settings as OpenAI, vLLM and llama.cpp spell them, or refuses them by name."""

from collections.abc import Collection, Iterator
from typing import Any

from specrouter.errors import RequestError
from specrouter.intake.checks import GUIDED
from specrouter.intake.grammars import Kind, Shape
from specrouter.intake.sampling import SAMPLING_FIELDS
from specrouter.server.apis.bodies import (
    Body,
    GenerationBody,
    ResponseFormat,
    StructuredOutputs,
    joined,
)

_PASSED_ON = {
    *SAMPLING_FIELDS,
    *("max_tokens", "speculation", "user", "stop", "stop_token_ids", "ignore_eos"),
    *("include_stop_str_in_output", "skip_special_tokens"),
}
_ALIASES = {
    **dict.fromkeys(("n_predict", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}
_SHAPES: dict[str, Kind] = {**GUIDED, "json_schema": "json", "grammar": "grammar"}
_BUDGETS = ("thinking_token_budget", "reasoning_budget", "thinking_budget_tokens")

# Fields that shape a prompt or an answer, for the routes that do not have them. Each has the values
# that ask for nothing. So does anything empty, zero or false, except where true is such a value.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # OpenAI's and Anthropic's
    **dict.fromkeys(("logprobs", "top_logprobs", "echo", "suffix", "tools", "functions"), ()),
    **dict.fromkeys(("audio", "web_search_options", "mcp_servers", "container"), ()),
    **dict.fromkeys(("reasoning", "reasoning_effort"), ()),
    **dict.fromkeys(("n", "best_of"), (1,)),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    # vLLM's
    **dict.fromkeys(("prompt_logprobs", "logprob_token_ids", "prompt_embeds", "documents"), ()),
    **dict.fromkeys(("chat_template", "continue_final_message", "add_special_tokens"), ()),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "logits_processors", "vllm_xargs"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "use_beam_search", "repetition_detection"), ()),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "watermarking"), ()),
    "return_tokens_as_token_ids": (),
    "add_generation_prompt": (True,),
    **dict.fromkeys(_BUDGETS, (-1,)),
    # llama.cpp's
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"), ()),
    **dict.fromkeys(("n_probs", "n_indent", "samplers", "lora", "grammar_lazy"), ()),
    **dict.fromkeys(("typical_p", "tfs_z", "n_cmpl", "min_keep"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (-1,)),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
}
_ZERO_ASKS = {"logprobs", "prompt_logprobs", *_BUDGETS}


def refuse_unsupported(body: Body, among: Collection[str] = _UNSUPPORTED) -> None:
    for key, value in (body.model_extra or {}).items():
        if key not in among or value in (idle := _UNSUPPORTED[key]):
            continue
        off = value is False and any(each is True for each in idle)
        if value or off or (key in _ZERO_ASKS and value is not False):
            raise RequestError(f"{key} is not supported here; leave it out", key)


def settings_of(body: GenerationBody) -> dict[str, Any]:
    """As `check_request` takes them."""
    refuse_unsupported(body)
    given = {key: value for key, value in vars(body).items() if value is not None}
    settings = {key: value for key, value in given.items() if key in _PASSED_ON}
    for name, alias in aliases_in(body).items():
        if name != "max_tokens" and settings.get(name, given[alias]) != given[alias]:
            raise RequestError(f"give only one of {name} and {alias}", alias)
        settings[name] = given[alias]
    if body.limit_is_ceiling or aliases_in(body).get("max_tokens") == "n_predict":
        settings["ceiling"] = settings.pop("max_tokens", None)
    settings["prediction"] = body.prediction and joined(body.prediction.content, "")
    settings["shapes"] = list(_shapes(body))
    return settings


def aliases_in(body: GenerationBody) -> dict[str, str]:
    """The settings that it gives under another name, with that name."""
    given = (alias for alias in _ALIASES if vars(body).get(alias) is not None)
    return {_ALIASES[alias]: alias for alias in given}


def shapes_of(wish: ResponseFormat | None, param: str) -> list[Shape]:
    if wish is None or wish.type == "text":
        return []
    inner = wish.json_schema or wish
    schema = wish.schema_ if inner.schema_ is None else inner.schema_
    if schema is None and wish.type == "json_schema":
        raise RequestError(f"{param} needs a schema", param)
    schema = {"type": "object"} if schema is None else schema
    return [Shape(param, "json", schema, inner.strict or wish.strict, or_calls=True)]


def _shapes(body: GenerationBody) -> Iterator[Shape]:
    yield from shapes_of(body.response_format, "response_format")
    for param, kind in _SHAPES.items():
        value = getattr(body, param)
        if value is not None and (value != "" or param in GUIDED):  # llama.cpp's default is "".
            yield Shape(param, kind, value)
    if body.structured_outputs:
        yield from _structured(body.structured_outputs, "structured_outputs")


def _structured(wish: StructuredOutputs, param: str) -> Iterator[Shape]:
    for key, value in (wish.model_extra or {}).items():
        if value and key != "disable_fallback":
            raise RequestError(f"{param}.{key[:40]} is not supported here; leave it out", param)
    given: list[tuple[Kind, Any]] = [
        ("json", wish.json_),
        ("json", {"type": "object"} if wish.json_object else None),
        ("regex", wish.regex),
        ("choice", wish.choice),
        ("grammar", wish.grammar),
    ]
    return (Shape(param, kind, value) for kind, value in given if value is not None)
