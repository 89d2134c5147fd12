"""The bodies of completions, chat and the tokenizer's routes."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from specrouter.intake.checks import MAX_LOGPROBS
from specrouter.server.apis.bodies import Body, GenerationBody, List, MaxTokens
from specrouter.server.apis.conversations import (
    MAX_MESSAGES,
    FunctionTool,
    Mode,
    Part,
    TemplateBody,
)

MAX_CHOICES = 256  # Prompts × n.
MAX_LOGPROB_ENTRIES = 1 << 20  # Held for one response. Each takes about 200 bytes.


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str | int | None = None
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | List[Part] = ""
    refusal: str = ""
    tool_calls: List[ToolCall] = []
    function_call: FunctionCall | None = None


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Tool(Body):
    type: Literal["function"] = "function"
    function: FunctionTool


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool]


class ToolSubset(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_proposers: bool = False
    max_completion_tokens: MaxTokens | None = None


class CompletionBody(ChoicesBody):
    """Unknown fields are ignored, and null means absent."""

    prompt: str | List[str] | List[StrictInt] | List[List[StrictInt]]
    suffix: str = ""
    max_tokens: MaxTokens | None = 16
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None


class ToolsBody(TemplateBody):
    tools: List[Tool] = []
    tool_choice: Mode | Tool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    functions: List[FunctionTool] = []
    function_call: Literal["none", "auto"] | FunctionTool | None = None


class ChatBody(ChoicesBody, ToolsBody):
    """Unknown fields are ignored, and null means absent. `max_tokens` is only a ceiling."""

    limit_is_ceiling = True

    messages: Messages
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class TokenizeBody(ToolsBody):
    """Give `prompt`, or `messages` with whatever else chat would be sent."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    # llama.cpp's spelling of `prompt`, and its options.
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: List[StrictInt]
