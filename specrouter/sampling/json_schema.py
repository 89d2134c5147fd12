"""A JSON Schema as part of a grammar."""

import json
from collections.abc import Mapping
from typing import Any

from specrouter.errors import RequestError, first_line

# A model may lay its JSON out as it likes, but cannot lose itself in endless white space.
_JSON_STYLE = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}


def lark_for_schema(schema: Any, param: str) -> str:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} is not valid JSON: {first_line(error)}", param) from error
    raise RequestError(f"{param} must be a JSON Schema object", param)
