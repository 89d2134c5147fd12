"""What the three chat APIs share in asking: parts of messages, functions, and template switches."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from specrouter.chat.conversation import Conversation
from specrouter.chat.formats.format import Message, Messages
from specrouter.chat.turn import Calling, Function
from specrouter.errors import RequestError
from specrouter.server.apis.bodies import Body, List, TextPart, joined

MAX_MESSAGES = 4096

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Mode = Literal["none", "auto", "required"]  # Of calling.
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]

_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")


class Part(Body):
    """Of a message. Images, sound and files are not supported."""

    type: Literal[
        "text",
        "input_text",
        "output_text",
        "refusal",
        "thinking",
        "redacted_thinking",
        "reasoning",
        "reasoning_text",
        "summary_text",
    ]
    text: str | None = None
    refusal: str | None = None
    thinking: str | List[TextPart] | None = None
    reasoning: str | None = None

    @model_validator(mode="after")
    def _has_words(self) -> Self:
        if self.type not in _THOUGHTS and self.text is None and self.refusal is None:
            raise ValueError("a part needs its text")
        return self

    @property
    def words(self) -> str:
        return self.text or self.refusal or joined(self.thinking or self.reasoning or "")


class FunctionTool(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Reasoning(Body):
    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: int | None = None


class TemplateBody(Body):
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = True

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude


def message_of(role: str, content: str | Sequence[Part]) -> Message:
    if isinstance(content, str):
        return {"role": role, "content": content}
    text = "\n".join(part.words for part in content if part.type not in _THOUGHTS)
    thought = "\n".join(part.words for part in content if part.type in _THOUGHTS and part.words)
    return {"role": role, "content": text, **({"reasoning_content": thought} if thought else {})}


def call_of(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def conversation_of(
    body: TemplateBody,
    messages: Messages,
    functions: Sequence[FunctionTool],
    mode: Mode,
    *,
    only: Collection[str] | None = None,
    several: bool = True,
    effort: str | None = None,
    think: bool | None = None,
    continues: bool = False,
) -> Conversation:
    """`only` names the functions that may be called. The last three are what the API's own fields
    say, and the body's switches come before them."""
    shown = [] if mode == "none" else functions
    allowed = [
        Function(f.name, f.parameters, f.strict) for f in shown if only is None or f.name in only
    ]
    if (mode == "required" and not allowed) or set(only or ()) - {f.name for f in allowed}:
        raise RequestError("tool_choice needs its function in tools", "tool_choice")
    if body.continue_final_message and body.add_generation_prompt:
        message = "give only one of continue_final_message and add_generation_prompt"
        raise RequestError(message, "continue_final_message")
    if body.reasoning.max_tokens is not None:
        raise RequestError("reasoning.max_tokens is not supported here; leave it out", "reasoning")
    described = (f.model_dump(exclude_none=True, exclude={"strict"}) for f in shown)
    return Conversation(
        messages=messages,
        variables=body.chat_template_kwargs,
        tools=[{"type": "function", "function": function} for function in described],
        calling=Calling(tuple(allowed), mode == "required", several),
        effort=body.reasoning_effort or body.reasoning.effort or effort,
        think=think if body.reasoning.enabled is None else body.reasoning.enabled,
        continues=continues if body.continue_final_message is None else body.continue_final_message,
        opens_turn=body.add_generation_prompt is not False,
        add_special_tokens=bool(body.add_special_tokens),
    )
