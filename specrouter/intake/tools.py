"""Reads the library's `tools` and `tool_choice`, which are written as in OpenAI's chat API."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from specrouter.chat.formats.format import Tools
from specrouter.chat.turn import Calling, Function
from specrouter.errors import RequestError

ToolChoice = str | Mapping[str, Any]

_NAME = re.compile(r"[\w.:-]{1,128}")
_FORM = '{"type": "function", "function": {"name": …, "parameters": {…}}}'


def read_tools(
    tools: Sequence[Mapping[str, Any]] | None, choice: ToolChoice | None, several: bool
) -> tuple[Tools, Calling]:
    """The tools that the model is told of, and the calls that it may or must make."""
    shown = list(map(_wrapped, tools or ()))
    functions = tuple(_function(tool["function"]) for tool in shown)
    match choice:
        case "none":
            return [], Calling()
        case None | "auto":
            return shown, Calling(functions, False, several)
        case "required":
            pass
        case str(name) | {"function": {"name": name}} | {"name": name}:
            functions, several = tuple(f for f in functions if f.name == name), False
        case _:
            functions = ()
    if not functions:
        message = "tool_choice must be auto or none or, with tools, required or the name of one"
        raise RequestError(message, "tool_choice")
    return shown, Calling(functions, True, several)


def _wrapped(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A function may be given without the wrapper that chat templates expect."""
    match tool:
        case {"function": {"name": str()}}:
            return dict(tool)
        case {"name": str(), **rest} if "input_schema" not in rest:
            return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    raise RequestError(f"tools must be a list, with each written as {_FORM}", "tools")


def _function(given: Mapping[str, Any]) -> Function:
    name, parameters = given["name"], given.get("parameters")
    if not _NAME.fullmatch(name):
        raise RequestError("a tool's name must be 1 to 128 letters, digits or _.:-", "tools")
    if not isinstance(parameters, dict | None):
        raise RequestError(f"the parameters of {name} must be a JSON schema, as a dict", "tools")
    return Function(name, parameters, bool(given.get("strict")))
