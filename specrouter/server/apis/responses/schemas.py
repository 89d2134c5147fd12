"""The body of a request for a response, and what the OpenAPI page says of the response."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from specrouter.server.apis.bodies import Body, GenerationBody, List, MaxTokens, ResponseFormat
from specrouter.server.apis.conversations import (
    MAX_MESSAGES,
    FunctionTool,
    Mode,
    Name,
    Part,
    TemplateBody,
)
from specrouter.server.openapi import Reported


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | List[Part]
    status: str = "completed"


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: List[Part] = []
    summary: List[Part] = []


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str | dict[str, Any] = "{}"


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: str | List[Part] = ""


class ReferenceItem(Body):
    """It is refused: nothing is stored."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def _kind(item: Any) -> Any:
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    usual = "item_reference" if fields.keys() == {"id"} else "message"
    return str(fields.get("type") or usual)


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReferenceItem, Tag("item_reference")],
    Discriminator(_kind),
]


class FlatTool(Body):
    """Only functions: the server runs no tools of its own."""

    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @property
    def function(self) -> FunctionTool:
        return FunctionTool(**self.model_dump(include=set(FunctionTool.model_fields)))


class FlatSubset(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: List[FlatTool]


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat(type="text")


class InputBody(TemplateBody):
    model: str | None = None
    input: str | Annotated[List[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    tools: List[FlatTool] = []
    tool_choice: Mode | FlatTool | FlatSubset = "auto"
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
    type: Literal["reasoning", "message", "function_call"]
    status: Literal["completed", "incomplete"]
    content: list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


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
