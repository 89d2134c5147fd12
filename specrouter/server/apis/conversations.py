"""What the three chat APIs share in asking: parts of messages, functions, and template switches."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from specrouter.chat.conversation import Conversation
from specrouter.chat.formats.format import Message, Messages
from specrouter.chat.turn import Calling, Function
from specrouter.errors import RequestError
from specrouter.server.apis.bodies import Body, List, TextPart, TypeName, joined

MAX_MESSAGES = 4096
# Claude Code begins its system prompt with this line, which is for Anthropic's accounts and changes
# between requests. In the prompt, it would keep all that follows from being found in the cache.
BILLING_LINE = re.compile(r'x-anthropic-billing-header:(?: *[\w-]+=[^\s;"\\]*;?)+\s*')

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Mode = Literal["none", "auto", "required"]  # Of calling.
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]

_LEFT_OUT = "left_out"  # A message's key for the kinds of part that became placeholders.
_MOST_NAMED = 8  # In one warning.
_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")


class Part(Body):
    """Of a message. The model is shown a placeholder for one that is not text, such as an image."""

    type: TypeName
    text: str | None = None
    refusal: str | None = None
    thinking: str | List[TextPart] | None = None
    reasoning: str | None = None

    @model_validator(mode="after")
    def _has_words(self) -> Self:
        if self.type in _TEXTS and self.text is None and self.refusal is None:
            raise ValueError("a part needs its text")
        return self

    @property
    def unreadable_kind(self) -> str | None:
        if self.type in (*_TEXTS, *_THOUGHTS):
            return None
        return self.type.removeprefix("input_").removesuffix("_url")

    @property
    def words(self) -> str:
        if kind := self.unreadable_kind:
            return f"[{kind} left out: only text can be shown]"
        return self.text or self.refusal or joined(self.thinking or self.reasoning or "")


class FunctionTool(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @property
    def definition(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"strict"})

    @property
    def announcement(self) -> str:
        """For a tool that is loaded in mid-conversation. Adding it to the list at the start of the
        prompt would lose all that is cached."""
        return f"You may now call this tool: {json.dumps(self.definition, ensure_ascii=False)}"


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
        return {"role": role, "content": content, _LEFT_OUT: []}
    text = "\n".join(part.words for part in content if part.type not in _THOUGHTS)
    thought = "\n".join(part.words for part in content if part.type in _THOUGHTS and part.words)
    left_out = [part.unreadable_kind for part in content if part.unreadable_kind]
    message = {"role": role, "content": text, _LEFT_OUT: left_out}
    return message | ({"reasoning_content": thought} if thought else {})


def warning_of(problem: str, names: Iterable[str]) -> list[str]:
    """One warning that names the things with that problem, if there are any."""
    distinct = list(dict.fromkeys(names))
    more = " and others" * (len(distinct) > _MOST_NAMED)
    return [f"{problem}: {', '.join(distinct[:_MOST_NAMED])}{more}"] if distinct else []


def warning_of_tools(types: Iterable[str]) -> list[str]:
    return warning_of("tools: those that a provider runs or defines are left out", types)


def call_of(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def conversation_of(
    body: TemplateBody,
    messages: Messages,
    functions: Sequence[FunctionTool],
    mode: Mode,
    *,
    deferred: Sequence[FunctionTool] = (),
    warnings: Sequence[str] = (),
    only: Collection[str] | None = None,
    several: bool = True,
    effort: str | None = None,
    think: bool | None = None,
    continues: bool = False,
) -> Conversation:
    """`deferred` functions may be called, but are not listed for the model. `only` names those
    that may be called, if not all may. The last three are what the API's own fields say, and the
    body's switches come before them."""
    shown, known = ([], []) if mode == "none" else (functions, [*functions, *deferred])
    allowed = [
        Function(f.name, f.parameters, f.strict) for f in known if only is None or f.name in only
    ]
    if (mode == "required" and not allowed) or set(only or ()) - {f.name for f in allowed}:
        raise RequestError("tool_choice needs its function in tools", "tool_choice")
    if body.continue_final_message and body.add_generation_prompt:
        message = "give only one of continue_final_message and add_generation_prompt"
        raise RequestError(message, "continue_final_message")
    if body.reasoning.max_tokens is not None:
        raise RequestError("reasoning.max_tokens is not supported here; leave it out", "reasoning")
    _refuse_new_media(messages)
    left_out = [kind for message in messages for kind in message.pop(_LEFT_OUT, ())]
    if messages[0]["role"] == "system" and (line := BILLING_LINE.match(messages[0]["content"])):
        rest = messages[0]["content"][line.end() :]
        messages = [messages[0] | {"content": rest}] * bool(rest or not messages[1:]) + messages[1:]
    return Conversation(
        messages=messages,
        variables=body.chat_template_kwargs,
        tools=[{"type": "function", "function": function.definition} for function in shown],
        calling=Calling(tuple(allowed), mode == "required", several),
        effort=body.reasoning_effort or body.reasoning.effort or effort,
        think=think if body.reasoning.enabled is None else body.reasoning.enabled,
        continues=continues if body.continue_final_message is None else body.continue_final_message,
        opens_turn=body.add_generation_prompt is not False,
        add_special_tokens=bool(body.add_special_tokens),
        warnings=(
            *warnings,
            *warning_of("the model reads only text, and was shown a placeholder for", left_out),
        ),
    )


def _refuse_new_media(messages: Messages) -> None:
    """What the user has just attached cannot be seen, and they must be told. Anywhere else it is
    only a placeholder, or the conversation could never go on. Where a tool's result cannot hold an
    image, agents send it as a user's message straight after."""
    turns = [message for message in messages if message["role"] not in ("system", "developer")]
    roles = [message["role"] for message in turns[-2:]]
    if roles[-1:] == ["user"] and roles[0] != "tool" and (kinds := turns[-1].get(_LEFT_OUT)):
        message = f"this server reads only text; send the last message without its {kinds[0]}"
        raise RequestError(message, "messages")
