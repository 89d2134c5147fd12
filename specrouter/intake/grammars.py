"""Writes what an answer must look like as a grammar, in llguidance's Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

from specrouter.chat import reasoning
from specrouter.errors import RequestError
from specrouter.models.pool import Pool
from specrouter.sampling.grammar import Grammar
from specrouter.sampling.json_schema import lark_for_schema

MAX_GRAMMAR_BYTES = 256 << 10
MAX_GUIDED_CHOICES, MAX_GUIDED_CHOICE_BYTES = 1 << 15, 1 << 20


def lark_for(param: str, value: Any) -> str:
    """The right-hand side of a Lark rule, for `guided_json`, `guided_regex` or `guided_choice`."""
    if param == "guided_regex" and isinstance(value, str):
        # Inside Lark's slashes, a slash and a line break must be escaped.
        escapes = {"/": "\\/", "\n": "\\n", "\\\n": "\\n"}
        body = re.sub(r"(?s)\\.|[/\n]|\\$", lambda m: escapes.get(m[0], m[0]), value)
        return f"/(?:{body})/"
    if param == "guided_choice" and isinstance(value, Sequence) and not isinstance(value, str):
        if value and all(isinstance(choice, str) for choice in value):
            return _lark_for_choices(value)
    elif param == "guided_json":
        return lark_for_schema(value, param)
    raise RequestError(
        f"{param} must be {'text' if 'regex' in param else 'a list of texts'}", param
    )


def _lark_for_choices(choices: Sequence[str]) -> str:
    """One terminal: as alternatives of a rule, each would be an item of the parser's every row."""
    if len(choices) > MAX_GUIDED_CHOICES:
        raise RequestError(f"guided_choice takes at most {MAX_GUIDED_CHOICES}", "guided_choice")
    texts = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    return f"CHOICE\nCHOICE: {' | '.join(texts)}"


def grammar_of(pool: Pool, lark: str, param: str, thinking: bool) -> Grammar:
    """`lark` defines the rule `answer`. A model that is `thinking` may finish that first."""
    most = MAX_GUIDED_CHOICE_BYTES if param == "guided_choice" else MAX_GRAMMAR_BYTES
    if len(lark) > most:
        raise RequestError(f"{param} is larger than {most >> 10} KiB", param)
    start = reasoning.then_answer(pool.tokenizer) if thinking else "start: answer"
    source = pool.source
    return Grammar(f"{start}\n{lark}\n", param, source.architecture.vocabulary, source.end_tokens)
