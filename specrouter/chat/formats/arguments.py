"""For formats that write a call's arguments one by one, with no JSON around them."""

import ast
import json
from contextlib import suppress
from typing import NamedTuple

from specrouter.sampling.json_schema import TYPES, Schema, type_of
from specrouter.sampling.lark import Lark

_WRITTEN_OUT = {"type", "properties", "required", "additionalProperties"}
_MOST_PYTHON = 1 << 16  # Characters. Python's parser is not made for more from strangers.


class Argument(NamedTuple):
    key: str
    schema: Schema
    required: bool


def arguments_of(lark: Lark, parameters: Schema) -> list[Argument] | None:
    """Those that a grammar is to allow. None if it leaves them all to the model."""
    whole, keys = _opened(parameters), keys_of(parameters)
    free = not keys and whole.member("").node is not False
    held = {"type"} if free and whole.member("").keywords else _WRITTEN_OUT
    for keyword in sorted(whole.keywords - held):
        lark.forgo(keyword, "#", "this model's calls can be held only to a list of arguments")
    required = set(whole.required)
    return None if free else [Argument(key, whole.member(key), key in required) for key in keys]


def keys_of(parameters: Schema) -> list[str]:
    whole = _opened(parameters)
    return list(dict.fromkeys([*whole.get("properties", dict), *whole.required]))


def _opened(parameters: Schema) -> Schema:
    if parameters.keywords == {"type", "$ref"}:
        parameters = parameters.part({"$ref": parameters.node["$ref"]})
    [whole] = parameters.options if len(parameters.options) == 1 else [parameters]
    return whole


def is_text(schema: Schema) -> bool:
    """Whether it allows any string, or listed ones, and besides those at most null."""
    plain = all(option.keywords <= {"type", "enum", "const"} for option in schema.options)
    return plain and "string" in schema.types <= {"string", "null"}


def texts_of(schema: Schema) -> list[str | None] | None:
    """The values of a schema that `is_text`, if they are listed."""
    if any(option.values is None for option in schema.options):
        return None
    values = (value for option in schema.options for value in option.values or ())
    return [value for value in values if type_of(value) in schema.types]


def as_json(text: str, types: frozenset[str] = TYPES) -> str:
    """A bare value, as one of these types if it can be, and otherwise as a string.

    Some templates show a model its values as Python prints them.
    """
    for read in (json.loads, _python_value):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = read(text)
            whole = isinstance(value, float) and value.is_integer()
            if type_of(value) in types or (whole and "integer" in types):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return json.dumps(text, ensure_ascii=False)


def _python_value(text: str) -> object:
    if text.strip() not in ("True", "False", "None") and text.lstrip()[:1] not in ("[", "{"):
        raise ValueError("JSON has read every other value that is not text")
    return ast.literal_eval(text[:_MOST_PYTHON].strip())
