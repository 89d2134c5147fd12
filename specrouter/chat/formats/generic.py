"""For a template of no known family: a JSON list of calls, which the model is told of in words.

SmolLM2 was trained on this form.
"""

import json

from specrouter.chat.formats.format import Tools, WritableFormat
from specrouter.chat.formats.json_calls import JsonCalls

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

If none of them suits the request, or you already have its result, answer in plain words.
Otherwise reply with nothing but your calls, in this form:
{example}"""
_EXAMPLE = {"function": {"name": "function_name", "arguments": {"argument_name": "value"}}}

GENERIC = JsonCalls(listed=True, trained=False)


def instructions(tools: Tools, form: WritableFormat) -> str:
    listed = json.dumps(tools, ensure_ascii=False)
    return _INSTRUCTIONS.format(tools=listed, example=form.written([_EXAMPLE]))


def report(results: list[str]) -> str:
    """What a user says in place of the tools' turns."""
    lines = [f"The call returned: {result}" for result in results]
    return "\n".join([*lines, "Tell me in plain words what this means for my request."])
