"""The tools of a Responses request, as the plain functions that chat templates know."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from specrouter.errors import RequestError
from specrouter.server.apis.conversations import FunctionTool, warning_of, warning_of_tools
from specrouter.server.apis.responses.schemas import (
    ChosenTool,
    NamedTool,
    Namespace,
    Tool,
    ToolSearch,
)

SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input."}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


class Callee(NamedTuple):
    """A tool as the client knows it."""

    type: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str = ""


def function_name(name: str, namespace: str) -> str:
    """What the model calls a tool. "functions" is the namespace of those that have no other."""
    return name if namespace in ("", "functions") else f"{namespace.rstrip('_')}__{name}"


class Tools:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.callees: dict[str, Callee] = {}  # By the function's name, as are the next two.
        self.listed: dict[str, FunctionTool] = {}
        self.deferred: dict[str, FunctionTool] = {}
        self._left_out: list[str] = []
        self._with_grammars: list[str] = []
        self.add(tools)

    @property
    def warnings(self) -> list[str]:
        problem = "tools: the model is shown the grammar of these, but not held to it"
        return warning_of_tools(self._left_out) + warning_of(problem, self._with_grammars)

    def add(self, tools: Sequence[Tool]) -> None:
        self.listed |= {function.name: function for function in self._functions(tools)}

    def load(self, tools: Sequence[Tool]) -> str:
        """For tools that come in mid-conversation. Returns what the model is to be told there."""
        functions = list(self._functions(tools))
        self.deferred |= {f.name: f for f in functions if f.name not in self.listed}
        return "\n".join(function.announcement for function in functions)

    def name_of(self, chosen: ChosenTool) -> str:
        """The function that `tool_choice` means. It need not give the namespace."""
        if chosen.type not in ("function", "custom") and chosen.type not in self.callees:
            message = f"tool_choice asks for {chosen.type}, which this server cannot run"
            raise RequestError(message, "tool_choice")
        name = function_name(chosen.name or chosen.type, chosen.namespace)
        alike = (key for key, callee in self.callees.items() if callee.name == name)
        return name if name in self.callees else next(alike, name)

    def _functions(self, tools: Sequence[Tool]) -> Iterator[FunctionTool]:
        for tool in tools:
            match tool:
                case NamedTool():
                    yield self._function(tool)
                case Namespace():
                    for index, member in enumerate(tool.tools):
                        # A namespace's description may be long, so only its first tool has it.
                        yield self._function(member, tool.name, None if index else tool.description)
                case ToolSearch(execution="client"):
                    self._register(Callee("tool_search", SEARCH))
                    yield FunctionTool(
                        name=SEARCH, description=tool.description, parameters=tool.parameters
                    )
                case _:
                    self._left_out.append(tool.type)

    def _function(
        self, tool: NamedTool, namespace: str = "", preface: str | None = None
    ) -> FunctionTool:
        name = self._register(Callee(tool.type, tool.name, namespace))
        texts = [preface and f"About all {namespace} tools: {preface}", tool.description]
        if tool.type == "custom":
            texts.append(f'Call it as you do any other tool, with that text as "{CUSTOM_INPUT}".')
            if grammar := tool.format.get("definition"):
                texts.append(f"The text must follow this grammar:\n{grammar}")
                self._with_grammars.append(tool.name)
        return FunctionTool.model_construct(  # With its namespace, a name may pass the limit.
            name=name,
            description="\n\n".join(filter(None, texts)) or tool.description,
            parameters=_CUSTOM_PARAMETERS if tool.type == "custom" else tool.parameters,
            strict=tool.strict,
        )

    def _register(self, callee: Callee) -> str:
        name = function_name(callee.name, callee.namespace)
        if self.callees.setdefault(name, callee) != callee:
            raise RequestError(f"tools has two that the model would both call {name}", "tools")
        return name
