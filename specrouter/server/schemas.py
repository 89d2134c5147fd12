"""Request bodies. They settle types; the engine checks ranges, for library users too."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from specrouter.engine.checks import SAMPLING_FIELDS, Prompt
from specrouter.errors import RequestError

MAX_CHOICES = 256  # Prompts × n.

_PASSED_ON = {
    *SAMPLING_FIELDS,
    "speculation",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "chat_template_kwargs",
}
# Known fields that are not honoured, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "logprobs": (),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (),
    "suffix": ("",),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "structured_outputs": (),
    "chat_template": (),
    "use_beam_search": (),
    "audio": (),
}


class _Body(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class TextPart(_Body):
    type: Literal["text"]
    text: str


def _joined(content: str | list[TextPart], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)


class Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {**(self.model_extra or {}), "role": role, "content": _joined(self.content, "\n")}


class Prediction(_Body):
    type: Literal["content"] = "content"
    content: str | list[TextPart]


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(_Body):
    model: str | None = None
    max_tokens: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: Annotated[Any, Field(description='"auto", "off" or {"chain", "lengths"}')] = None
    prediction: Prediction | None = None
    return_token_ids: bool = False

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None

    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The arguments of `build_request`."""
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not False and value not in _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported; leave it out", name)
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {
            **{name: value for name, value in given.items() if name in _PASSED_ON},
            "max_tokens": given.get("max_completion_tokens", self.max_tokens),
            "prediction": self.prediction and _joined(self.prediction.content, ""),
        }


class CompletionBody(GenerationBody):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: int | None = 16

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one else list(prompt)


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]


class PinBody(_Body):
    speculation: Any
