"""The bodies of Ollama's API."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, WithJsonSchema, model_validator

from specrouter.server.apis.bodies import Body, GenerationBody, List, TypeName
from specrouter.server.apis.conversations import MAX_MESSAGES, Effort
from specrouter.server.apis.embeddings.computing import MAX_INPUTS
from specrouter.server.apis.openai.schemas import Alternatives, Message, Tool, ToolsBody

# Those that shape an answer. The rest say how Ollama's own runner is to load the model.
_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "repeat_last_n"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty"),
)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = (
    rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}})({'|'.join(sorted(_SECONDS, key=len)[::-1])})"
)


def _seconds(given: Any) -> float:
    """A number of seconds, or a duration such as 1h30m. A negative one is for ever."""
    if isinstance(given, str) and re.fullmatch(rf"[-+]?(?:{_AMOUNT}){{1,8}}", given):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_AMOUNT, given))
        given = -seconds if given.startswith("-") else seconds
    if not re.fullmatch(r"-?\d{1,20}(\.\d*)?(e-\d+)?", str(given)):
        raise ValueError("give a number of seconds, or a duration such as 10m")
    return math.inf if float(given) < 0 else float(given)


KeepAlive = Annotated[
    float, BeforeValidator(_seconds), WithJsonSchema({"type": ["number", "string"]})
]


class OllamaTool(Tool):
    type: Literal["function", ""] = "function"  # type: ignore[assignment]  # Go's empty value.


class OllamaBody(GenerationBody, ToolsBody):
    limit_is_ceiling = True
    own_names: ClassVar = {"max_tokens": "num_predict", "reasoning": "think"}

    stream: bool = True
    tools: List[OllamaTool] = []  # type: ignore[assignment]
    options: dict[str, Any] = {}
    format: Literal["", "json"] | dict[str, Any] = ""
    think: StrictBool | Effort | None = None
    keep_alive: KeepAlive | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(options := data.get("options"), dict):
            return data
        lifted = {name: options[name] for name in _OPTIONS if options.get(name) is not None}
        most = options.get("num_predict")
        unlimited = most is None or (isinstance(most, int | float) and most <= 0)
        return data | lifted | ({} if unlimited else {"max_tokens": most})


class OllamaMessage(Message):
    role: TypeName  # type: ignore[assignment]  # Some templates have roles of their own.
    thinking: str = ""
    images: List[Any] = []
    tool_name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_any_case_of_role(cls, data: Any) -> Any:
        named = isinstance(data, dict) and isinstance(data.get("role"), str)
        return data | {"role": data["role"].lower()} if named else data


class OllamaChatBody(OllamaBody):
    """With no messages, it only loads the model, or with a `keep_alive` of 0 unloads it."""

    messages: Annotated[List[OllamaMessage], Field(max_length=MAX_MESSAGES)] = []


class OllamaGenerateBody(OllamaBody):
    """With no prompt, it only loads the model, or with a `keep_alive` of 0 unloads it."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: List[StrictInt] = []
    template: str = ""
    images: List[Any] = []


class OllamaEmbedBody(Body):
    model: str | None = None
    input: str | Annotated[List[str], Field(max_length=MAX_INPUTS)] = []
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0)] = 0
    keep_alive: KeepAlive | None = None


class OllamaEmbeddingBody(Body):
    model: str | None = None
    prompt: str = ""
    keep_alive: KeepAlive | None = None


class OllamaShowBody(Body):
    model: str | None = None
    name: str | None = None  # Its older spelling.
