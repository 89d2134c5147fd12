"""Request bodies. They settle types; the engine checks ranges, for library users too."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from specrouter.intake.checks import MAX_BIASES, MAX_LOGPROBS, RANGES
from specrouter.routing.cost import MAX_LENGTH

MAX_CHOICES = 256  # Prompts × n.
MAX_MESSAGES = 4096
MAX_LOGPROB_ENTRIES = 1 << 20  # Held for one response. Each takes about 200 bytes.

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # A long list must not become as many errors.


def _ranged(name: str) -> Any:
    _, least, most = RANGES[name]
    return Field(None, json_schema_extra={"minimum": least, "maximum": most})


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class TextPart(Body):
    type: Literal["text"]
    text: str


def joined(content: str | list[TextPart], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[TextPart] = ""
    tool_calls: List[ToolCall] = []


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Body):
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | List[TextPart]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


# The engine parses this field, with better messages than a union's.
SpeculationField = Annotated[
    Any,
    Field(
        description="A chain is listed cheapest first and ends with the target.",
        json_schema_extra={
            "anyOf": [
                {"enum": ["auto", "off"]},
                {
                    "type": "object",
                    "required": ["chain"],
                    "properties": {
                        "chain": {"type": "array", "items": {"type": "string"}},
                        "lengths": {
                            "type": "array",
                            "items": {"type": "integer", "minimum": 1, "maximum": MAX_LENGTH},
                        },
                    },
                },
            ]
        },
    ),
]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class GenerationBody(Body):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: SpeculationField = None
    prediction: Prediction | None = None
    return_token_ids: bool = False
    return_proposers: bool = False
    user: str | None = None

    temperature: float | None = _ranged("temperature")
    top_k: int | None = _ranged("top_k")
    top_p: float | None = _ranged("top_p")
    min_p: float | None = _ranged("min_p")
    presence_penalty: float | None = _ranged("presence_penalty")
    frequency_penalty: float | None = _ranged("frequency_penalty")
    repetition_penalty: float | None = _ranged("repetition_penalty")
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True, max_length=MAX_BIASES)] | None = (
        None
    )
    seed: int | None = _ranged("seed")

    min_tokens: int | None = _ranged("min_tokens")
    stop: str | List[str] | None = None
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None


class CompletionBody(GenerationBody):
    """Unknown fields are ignored, and null means absent."""

    prompt: str | List[str] | List[StrictInt] | List[List[StrictInt]]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None


class ChatBody(GenerationBody):
    """Unknown fields are ignored, and null means absent."""

    messages: Messages
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: List[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class TokenizeBody(Body):
    """Give `prompt` or `messages`."""

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] | None = None


class DetokenizeBody(Body):
    tokens: List[StrictInt]
