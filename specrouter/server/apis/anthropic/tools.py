"""The tools of a Messages request: those that are listed, deferred or left out."""

from specrouter.errors import RequestError
from specrouter.server.apis.anthropic.schemas import (
    ClientTool,
    CountBody,
    ProviderTool,
    ToolChangeBlock,
    ToolReference,
)
from specrouter.server.apis.conversations import FunctionTool, Part, warning_of, warning_of_tools


class Tools:
    """A deferred tool is described to the model where the conversation first refers to it."""

    def __init__(self, body: CountBody) -> None:
        chosen = body.tool_choice.name if body.tool_choice.type == "tool" else None
        left_out = [tool for tool in body.tools if isinstance(tool, ProviderTool)]
        if any(tool.name == chosen for tool in left_out):
            message = "tool_choice names a tool that only its provider can run; this server cannot"
            raise RequestError(message, "tool_choice")
        self._left_out = [tool.type for tool in left_out]
        # Without the provider's search, nothing would ever load a deferred tool.
        defers = not any(kind.startswith("tool_search") for kind in self._left_out)
        self.listed, self.deferred = list[FunctionTool](), dict[str, FunctionTool]()
        for tool in body.tools:
            if not isinstance(tool, ClientTool):
                continue
            if defers and tool.defer_loading and tool.name != chosen:
                self.deferred[tool.name] = tool.function
            else:
                self.listed.append(tool.function)
        self._loaded: dict[str, None] = {}

    @property
    def warnings(self) -> list[str]:
        loaded = warning_of("tool_reference: the model is told in words of", self._loaded)
        return warning_of_tools(self._left_out) + loaded

    def in_words(self, block: ToolReference | ToolChangeBlock) -> Part:
        reference = block.tool if isinstance(block, ToolChangeBlock) else block
        name = reference.tool_name or reference.name
        if isinstance(tool := reference.definition, ClientTool):
            name, self.deferred[tool.name] = tool.name, tool.function
            self._loaded.pop(name, None)
        if not name:  # It is one of the provider's.
            return Part(type=block.type)
        if block.type == "tool_removal":
            return Part(type="text", text=f"You may no longer call {name}.")
        is_new = name in self.deferred and name not in self._loaded
        self._loaded[name] = None
        text = self.deferred[name].announcement if is_new else f"You may now call {name}."
        return Part(type="text", text=text)
