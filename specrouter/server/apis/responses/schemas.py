"""The body of a request for a response, and what the OpenAPI page says of the response."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from specrouter.server.apis.bodies import (
    Body,
    GenerationBody,
    List,
    MaxTokens,
    ResponseFormat,
    TypeName,
    by_type,
    fields_of,
)
from specrouter.server.apis.conversations import (
    MAX_MESSAGES,
    Mode,
    Name,
    Part,
    Reasoning,
    TemplateBody,
)
from specrouter.server.openapi import Reported


class NamedTool(Body):
    """A function, or a custom tool, whose input is one free text."""

    type: Literal["function", "custom"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = {}  # A custom tool's.


class Namespace(Body):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: List[NamedTool]


class ToolSearch(Body):
    """It is offered only if the client runs it."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ProviderTool(Body):
    """One that OpenAI runs or defines. It is left out."""

    type: TypeName


Tool = Annotated[
    Annotated[NamedTool, Tag("function")]
    | Annotated[NamedTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[ToolSearch, Tag("tool_search")]
    | Annotated[ProviderTool, Tag("other")],
    by_type(["function", "custom", "namespace", "tool_search"]),
]


class ChosenTool(Body):
    type: TypeName
    name: str = ""
    namespace: str = ""


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: List[ChosenTool]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | List[Part]
    status: str = "completed"


class AgentMessageItem(Body):
    """From another of the client's agents."""

    type: Literal["agent_message"]
    author: str = ""
    content: str | List[Part]


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: List[Part] = []
    summary: List[Part] = []


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str | dict[str, Any] = "{}"
    input: str = ""  # A custom tool's.


class ResultItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: str | List[Part] = ""


class SearchCallItem(Body):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: str | dict[str, Any] = "{}"


class ToolsItem(Body):
    """Tools that are added to the request's, or that a search has found."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: List[Tool] = []


class ConfigurationItem(Body):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()


class ReferenceItem(Body):
    """It is refused: nothing is stored."""

    type: Literal["item_reference"] = "item_reference"
    id: str


class OtherItem(Body):
    """Such as the call of a provider's tool. It is left out."""

    type: TypeName


_ITEM_TAGS = {
    **dict.fromkeys(("function_call", "custom_tool_call"), "call"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "result"),
    **dict.fromkeys(("additional_tools", "tool_search_output"), "tools"),
    "message": "message",
    "agent_message": "agent_message",
    "reasoning": "reasoning",
    "tool_search_call": "search",
    "configuration_update": "configuration",
    "item_reference": "reference",
}


def _tag_of(item: Any) -> str:
    fields = fields_of(item)
    usual = "item_reference" if fields.keys() == {"id"} else "message"
    return _ITEM_TAGS.get(str(fields.get("type") or usual), "other")


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[AgentMessageItem, Tag("agent_message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("call")]
    | Annotated[ResultItem, Tag("result")]
    | Annotated[SearchCallItem, Tag("search")]
    | Annotated[ToolsItem, Tag("tools")]
    | Annotated[ConfigurationItem, Tag("configuration")]
    | Annotated[ReferenceItem, Tag("reference")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(_tag_of),
]


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: str = "medium"


class InputBody(TemplateBody):
    model: str | None = None
    input: str | Annotated[List[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    tools: List[Tool] = []
    tool_choice: Annotated[Mode | ChosenTools | ChosenTool, Field(union_mode="left_to_right")] = (
        "auto"
    )
    parallel_tool_calls: bool = True


class ResponsesBody(GenerationBody, InputBody):
    """Nothing is stored, so `input` holds the whole conversation."""

    own_names: ClassVar = {"messages": "input", "prompt": "input"}
    limit_is_ceiling = True

    max_output_tokens: MaxTokens | None = None
    text: TextOptions = TextOptions()
    include: List[str] = []
    metadata: dict[str, str] = {}


class OutputItem(BaseModel):
    id: str
    type: Literal["reasoning", "message", "function_call", "custom_tool_call", "tool_search_call"]
    status: Literal["completed", "incomplete"]
    content: list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ModelResponse(Reported):
    id: str
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: ResponseUsage
