"""The body of a request for a message, and what the OpenAPI page says of the message."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, Tag

from specrouter.server.apis.bodies import (
    Body,
    GenerationBody,
    List,
    ResponseFormat,
    TextPart,
    TypeName,
    by_type,
)
from specrouter.server.apis.conversations import (
    MAX_MESSAGES,
    Effort,
    FunctionTool,
    Name,
    Part,
    TemplateBody,
)
from specrouter.server.openapi import Reported


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False

    @property
    def function(self) -> FunctionTool:
        return FunctionTool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )


class ProviderTool(Body):
    """One that Anthropic runs or defines. It is left out."""

    type: TypeName
    name: str = ""


Tool = Annotated[
    Annotated[ClientTool, Tag("custom")] | Annotated[ProviderTool, Tag("other")],
    by_type(["custom"], usual="custom"),
]


class ToolReference(Body):
    """It names one of the request's tools, or has the definition of a new one."""

    type: TypeName
    tool_name: Name | None = None
    name: Name | None = None
    definition: Tool | None = None


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: ToolReference


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


ResultPart = Annotated[
    Annotated[ToolReference, Tag("tool_reference")] | Annotated[Part, Tag("other")],
    by_type(["tool_reference"]),
]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[ResultPart] = ""
    is_error: bool = False


ContentBlock = Annotated[
    Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[ToolChangeBlock, Tag("tool_addition")]
    | Annotated[ToolChangeBlock, Tag("tool_removal")]
    | Annotated[Part, Tag("other")],
    by_type(["tool_use", "tool_result", "tool_addition", "tool_removal"]),
]


class OutputConfig(Body):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class BlockMessage(Body):
    role: Literal["system", "user", "assistant"]
    content: str | List[ContentBlock] = ""
    output_config: OutputConfig = OutputConfig()  # Its effort holds from this message on.


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class Metadata(Body):
    user_id: str | None = None


class CountBody(TemplateBody):
    model: str | None = None
    messages: Annotated[List[BlockMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | List[TextPart] = ""
    tools: List[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()


class MessagesBody(GenerationBody, CountBody):
    """`max_tokens` is only a ceiling. A last message of the assistant's is continued."""

    own_names: ClassVar = {"prompt": "messages"}
    limit_is_ceiling = True

    stop_sequences: List[str] | None = None
    output_format: ResponseFormat | None = None
    metadata: Metadata = Metadata()


class AnswerBlock(BaseModel):
    type: Literal["thinking", "text", "tool_use"]
    thinking: str | None = None
    signature: str | None = None
    text: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None


class MessageUsage(BaseModel):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class AnsweringMessage(Reported):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[AnswerBlock]
    stop_reason: Literal[
        "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: MessageUsage
