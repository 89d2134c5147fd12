"""Compiles what an answer must look like, with llguidance. The GIL is released meanwhile."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from specrouter.errors import RequestError, first_line
from specrouter.models.pool import Pool
from specrouter.speculation.grammar import Grammar

MAX_GRAMMAR_BYTES = 256 << 10

# A model may lay its JSON out as it likes, but cannot lose itself in endless white space.
_JSON_STYLE = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}


def lark_for(param: str, value: Any) -> str:
    """The right-hand side of a Lark rule, for `guided_json`, `guided_regex` or `guided_choice`."""
    if param == "guided_regex" and isinstance(value, str):
        # Inside Lark's slashes, a slash and a line break must be escaped.
        escapes = {"/": "\\/", "\n": "\\n", "\\\n": "\\n"}
        body = re.sub(r"(?s)\\.|[/\n]|\\$", lambda m: escapes.get(m[0], m[0]), value)
        return f"/(?:{body})/"
    if param == "guided_choice" and isinstance(value, Sequence) and not isinstance(value, str):
        if value and all(isinstance(choice, str) for choice in value):
            return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    elif param == "guided_json":
        return lark_for_schema(value, param)
    raise RequestError(
        f"{param} must be {'text' if 'regex' in param else 'a list of texts'}", param
    )


def lark_for_schema(schema: Any, param: str) -> str:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not valid JSON: {first_line(error)}", param) from error
    raise RequestError(f"{param} must be a JSON Schema object", param)


def compile_grammar(pool: Pool, lark: str, param: str, thinking: bool) -> Grammar:
    """`lark` defines the rule `answer`. A model that is `thinking` may finish that first."""
    if len(lark) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{param} is larger than {MAX_GRAMMAR_BYTES >> 10} KiB", param)
    start = "start: answer"
    if thinking:
        end = pool.tokenizer.in_lark("</think>")
        thought = (
            f"thought: /(?s:.*)/ {end}"
            if end.startswith("<")
            else f"thought[lazy]: /(?s:.*)/ {end}"
        )
        start = f"start: thought /\\n{{0,2}}/ answer\n{thought}"
    try:
        matcher = _matcher(pool.tokenizer.for_grammars, f"{start}\n{lark}\n")
    except ValueError as error:
        raise RequestError(
            f"{param} cannot be enforced: {first_line(error)[:300]}", param
        ) from error
    return Grammar(matcher, pool.checkpoint.vocabulary, pool.checkpoint.end_tokens)


@lru_cache(maxsize=16)
def _matcher(tokenizer: Any, lark: str) -> Any:
    from llguidance import LLMatcher

    matcher = LLMatcher(tokenizer, lark, log_level=0)
    matcher.compute_bitmask()  # Some faults show only now.
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher
