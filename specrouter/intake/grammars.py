"""Writes what an answer must look like as a grammar, in llguidance's Lark."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from specrouter.chat.turn import Calling, Turn
from specrouter.errors import RequestError, first_line
from specrouter.models.pool import Pool
from specrouter.sampling.grammar import Grammar
from specrouter.sampling.lark import MAX_GRAMMAR_BYTES, Lark, quoted

MAX_GUIDED_CHOICES, MAX_GUIDED_CHOICE_BYTES = 1 << 15, 1 << 20

_FEW_CHOICES = 64  # So many can be alternatives of a rule, which unlike a terminal can hold tokens.
# The first two cannot be rolled back over a rejected draft, and the last would have no effect.
_LARK_OPTIONS = re.compile(r"(?m)^[ \t]*[\w-]+[ \t]*\[[^\]\n]*\b(stop|max_tokens|temperature) *=")

Kind = Literal["json", "regex", "choice", "grammar"]


class Shape(NamedTuple):
    """What an answer must look like."""

    param: str  # The request's field that says so.
    kind: Kind
    value: Any
    strict: bool = False
    or_calls: bool = False  # Whether the model may call a tool instead.


def grammar_of(pool: Pool, turn: Turn, shapes: Sequence[Shape]) -> tuple[Grammar | None, list[str]]:
    """With warnings of what it does not enforce."""
    if len(shapes) > 1:
        named = " and ".join(shape.param for shape in shapes)
        raise RequestError(f"give only one of {named}", shapes[0].param)
    lark, text, whole = Lark(pool.tokenizer, turn.markers), None, False
    for shape in shapes:
        lark.param = shape.param
        whole = shape.kind != "json" and turn.is_spelt_by(str(shape.value).replace("\\", ""))
        if (turn.calling.required and not shape.or_calls) or (whole and turn.calling.is_enforced):
            raise RequestError(f"give only one of {shape.param} and enforced tools", shape.param)
        if not shape.or_calls:
            turn = replace(turn, calling=Calling())
        text = _in_lark(lark, shape, whole)
    if not (start := text if whole else turn.in_lark(lark, text)):
        return None, []
    vocabulary, ends = pool.source.architecture.vocabulary, pool.source.end_tokens
    return Grammar(lark.source(start), lark.param, vocabulary, ends), lark.warnings


def _in_lark(lark: Lark, shape: Shape, whole: bool) -> str:
    param, value = shape.param, shape.value
    if shape.kind == "json":
        return lark.json(lark.enforceable(value, shape.strict))
    if shape.kind == "choice":
        listed = isinstance(value, Sequence) and not isinstance(value, str)
        if not (listed and value and all(isinstance(choice, str) for choice in value)):
            raise RequestError(f"{param} must be a list of texts", param)
        if whole and len(value) <= _FEW_CHOICES:
            return lark.rule(" | ".join(map(lark.text, value)))
        return _choices_in_lark(lark, value)
    if not isinstance(value, str):
        raise RequestError(f"{param} must be text", param)
    if shape.kind == "grammar":
        return _grammar_in_lark(lark, value)
    # Inside Lark's slashes, a slash and a line break must be escaped.
    escapes = {"/": "\\/", "\n": "\\n", "\\\n": "\\n"}
    body = re.sub(r"(?s)\\.|[/\n]|\\$", lambda m: escapes.get(m[0], m[0]), value)
    return lark.rule(f"/(?:{body})/")


def _choices_in_lark(lark: Lark, choices: Sequence[str]) -> str:
    """One terminal: as alternatives of a rule, each would be an item of the parser's every row."""
    param, body = lark.param, " | ".join(map(quoted, choices))
    if len(choices) > MAX_GUIDED_CHOICES:
        raise RequestError(f"{param} takes at most {MAX_GUIDED_CHOICES}", param)
    if len(body) > MAX_GUIDED_CHOICE_BYTES:
        raise RequestError(f"{param} is larger than {MAX_GUIDED_CHOICE_BYTES >> 10} KiB", param)
    lark.reserve(len(body))
    return lark.terminal(body)


def _grammar_in_lark(lark: Lark, text: str) -> str:
    """From llama.cpp's GBNF, or from Lark."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if len(text) > MAX_GRAMMAR_BYTES:
        raise lark.too_large()
    if not re.search(r"(?m)^[ \t]*start[ \t]*:(?!:)", text):
        try:
            text = gbnf_to_lark(text)
        except Exception as error:  # It has no type of its own for a bad grammar.
            cause = first_line(error)[:200]
            raise RequestError(f"{lark.param} is not GBNF or Lark: {cause}", lark.param) from error
    elif option := _LARK_OPTIONS.search(text):
        raise RequestError(f"{lark.param} cannot give a rule the option {option[1]}", lark.param)
    return lark.rule(f"%lark {{\n{text}\n}}")
