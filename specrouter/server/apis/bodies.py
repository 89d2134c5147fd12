"""What every API's request body shares. Bodies settle types, and `intake` checks ranges."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, model_validator

from specrouter.intake.checks import NO_LIMIT
from specrouter.intake.sampling import MAX_BIASES, RANGES
from specrouter.routing.cost import MAX_LENGTH

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # A long list must not become as many errors.
TypeName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]  # Warnings repeat it.
MaxTokens = Annotated[int, Field(ge=NO_LIMIT)]

_NEVER = -100  # The lowest bias.


def _ranged(name: str) -> Any:
    _, least, most = RANGES[name]
    return Field(None, json_schema_extra={"minimum": least, "maximum": most})


def _from_pairs(biases: Any) -> Any:
    """llama.cpp's spelling: [[token, bias], …], where a bias of false bans the token."""
    if isinstance(biases, list) and all(isinstance(p, list) and len(p) == 2 for p in biases):
        return {str(token): _NEVER if bias is False else bias for token, bias in biases}
    return biases


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def fields_of(item: Any) -> dict[str, Any]:
    """A discriminator is given JSON when a body is read, and a model when it is echoed."""
    return item if isinstance(item, dict) else getattr(item, "__dict__", {})


def by_type(known: Collection[str], usual: str = "other") -> Discriminator:
    """Tells the members of a union apart by `type`, which is `usual` if it is left out. Clients
    add types all the time, so one that is not known gets the tag "other"."""

    def tag(item: Any) -> str:
        kind = str(fields_of(item).get("type") or usual)
        return kind if kind in known else "other"

    return Discriminator(tag)


class TextPart(Body):
    type: Literal["text"]
    text: str


def joined(content: str | list[TextPart], separator: str = "\n") -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


class JsonSchema(Body):
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None
    strict: bool = False


class ResponseFormat(JsonSchema):
    """The schema may be in `json_schema`, or beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    json_: Annotated[dict[str, Any] | str | None, Field(alias="json")] = None
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | List[TextPart]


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
Biases = Annotated[
    dict[int, float], Field(fail_fast=True, max_length=MAX_BIASES), BeforeValidator(_from_pairs)
]


class GenerationBody(Body):
    # By the names that errors are raised with: the fields that this API has in their place.
    own_names: ClassVar[dict[str, str]] = {}
    # Whether the context may cut an answer short of `max_tokens`, instead of refusing it.
    limit_is_ceiling: ClassVar[bool] = False

    model: str | None = None
    max_tokens: MaxTokens | None = None
    n_predict: MaxTokens | None = None
    stream: bool = False
    speculation: SpeculationField = None
    prediction: Prediction | None = None
    user: str | None = None
    cache_salt: str | None = None

    temperature: float | None = _ranged("temperature")
    top_k: int | None = _ranged("top_k")
    top_p: float | None = _ranged("top_p")
    min_p: float | None = _ranged("min_p")
    presence_penalty: float | None = _ranged("presence_penalty")
    frequency_penalty: float | None = _ranged("frequency_penalty")
    repetition_penalty: float | None = _ranged("repetition_penalty")
    repeat_penalty: float | None = _ranged("repetition_penalty")
    repeat_last_n: int | None = _ranged("repeat_last_n")
    logit_bias: Biases | None = None
    seed: int | None = _ranged("seed")

    min_tokens: int | None = _ranged("min_tokens")
    stop: str | List[str] | None = None
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None
    json_schema: dict[str, Any] | str | None = None
    grammar: str | None = None
