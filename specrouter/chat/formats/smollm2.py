"""SmolLM2: a JSON list of calls. Its template has no place for tools, so this suits any model."""

import json

from specrouter.chat.formats.format import Tools
from specrouter.chat.formats.json_calls import JsonCalls

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

If none of them suits the request, or you already have its result, answer in plain words.
Otherwise reply with nothing but your calls, in this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""

SMOLLM2 = JsonCalls(listed=True)


def instructions(tools: Tools) -> str:
    return _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))


def report(results: list[str]) -> str:
    """What a user says in place of the tools' turns."""
    lines = [f"The call returned: {result}" for result in results]
    return "\n".join([*lines, "Tell me in plain words what this means for my request."])
