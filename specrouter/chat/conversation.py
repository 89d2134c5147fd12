"""What a client has said and asked for, and how that becomes a model's prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specrouter.chat import history
from specrouter.chat.capabilities import Capabilities, capabilities_of
from specrouter.chat.described import Description, description_of
from specrouter.chat.effort import switches_of
from specrouter.chat.formats.format import ChatFormat, Messages, Stage, Tools
from specrouter.chat.formats.known import format_of
from specrouter.chat.turn import Calling, Turn, tail_of
from specrouter.errors import RequestError
from specrouter.models.markers import each_text, whole_characters
from specrouter.models.tokenizer import Ending, Tokenizer

_UNHEEDED = "reasoning: this model's chat template has no setting for it"


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Any]
    variables: Mapping[str, Any] | None = None  # For the template.
    tools: Tools = field(default_factory=list)  # Those that the model is told of.
    calling: Calling = field(default_factory=Calling)
    effort: str | None = None  # Of thinking. "none" turns it off, and any other on.
    think: bool | None = None  # The same, for a client that names no effort.
    continues: bool = False  # Whether the answer is more of the last message.
    opens_turn: bool = True
    add_special_tokens: bool = False  # Beyond those that the template writes.
    warnings: tuple[str, ...] = ()  # Of what the client sent and the model will not see.

    def turn(self, tokenizer: Tokenizer, most: int) -> Turn:
        """Its prompt is whole or, if that has more than `most` tokens, only some more than that."""
        try:
            return self._turn(tokenizer, most)
        except RecursionError as error:  # A call's arguments are JSON within the body's.
            raise RequestError("messages nest too deeply", "messages") from error

    def _turn(self, tokenizer: Tokenizer, most: int) -> Turn:
        capabilities = capabilities_of(tokenizer)
        form, description, told = self._format(tokenizer, capabilities)
        variables, unheeded = self._variables(tokenizer, form)
        given = [history.plain(self.messages), self.tools, variables]
        messages, tools, variables = each_text(given, whole_characters)
        messages, ending = self._ending(messages)
        messages = history.fitted(messages, tools, form, capabilities, told)
        tools = [] if told else tools
        spoken = form.call_markers() if told or not capabilities.calls else ()

        def encode(messages: Messages, tools: Tools) -> list[int]:
            if capabilities.arguments_as_text:
                messages = history.with_arguments_as_text(messages)
            if all(name in tokenizer.chat_template for name in history.LANGUAGES):
                messages = history.with_languages(messages, variables)
            return tokenizer.encode_chat(
                messages, variables, tools, most, ending, spoken, self.add_special_tokens
            )

        try:
            prompt = encode(messages, tools)
        except RequestError:
            messages = history.strictly_fitted(messages, capabilities)
            prompt = encode(messages, list(map(_full, tools)))

        stage = _stage(form, ending, messages[-1], tail_of(tokenizer, prompt))
        if stage == "thinking" and ending == "turn" and variables.get("enable_thinking") is False:
            prompt += tokenizer.encode(f"{form.think_closer}\n\n", most, False)
            stage, unheeded = "start", ()
        warnings = (*self.warnings, *unheeded)
        return Turn(tokenizer, prompt, form, stage, self.calling, description, warnings)

    def _format(
        self, tokenizer: Tokenizer, capabilities: Capabilities
    ) -> tuple[ChatFormat, Description | None, bool]:
        """With any description that reads the answer, and whether the model must be told of tools
        in words, because its template leaves them out or its own way to call them is not known."""
        form = format_of(tokenizer.chat_template, capabilities)
        description = description_of(tokenizer)
        told = not (form.trained and capabilities.tools)
        # transformers would read a known format alike, but hold each call back until it is whole.
        if not description or (form.trained and description.agrees_with(form)):
            return form, None, told
        form = description.with_thinking(form)
        if self.calling.is_enforced:  # A grammar can be written only for a known format.
            return form, None, told
        has_its_own = (
            "tool_calls" in description.fields and capabilities.tools and capabilities.calls
        )
        return form, description, told and not has_its_own

    def _variables(
        self, tokenizer: Tokenizer, form: ChatFormat
    ) -> tuple[dict[str, Any], tuple[str, ...]]:
        """With a warning if the model will then not think as it was asked to."""
        given = dict(self.variables or {})
        thinks = self.effort != "none" if self.effort and self.think is None else self.think
        if thinks is None:
            return given, ()
        effort = None if "reasoning_effort" in given else self.effort
        switches, can_turn_on, can_turn_off, warnings = switches_of(tokenizer, thinks, effort)
        anyway = thinks == (form.think_opener in tokenizer.chat_template)
        heeded = anyway or (can_turn_on if thinks else can_turn_off)
        return switches | given, warnings if heeded else (_UNHEEDED,)

    def _ending(self, messages: Messages) -> tuple[Messages, Ending]:
        if not self.continues:
            return messages, "turn" if self.opens_turn else "nothing"
        last = messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RequestError("only an assistant's text can be continued", "messages")
        if last["content"] or "reasoning_content" in last:
            return messages, "content" if last["content"] else "reasoning_content"
        return messages[:-1] or messages, "turn"


def _stage(form: ChatFormat, ending: Ending, last: dict[str, Any], tail: str) -> Stage:
    if ending == "content":
        _, opened, rest = last["content"].rpartition(form.think_opener)
        return "thinking" if opened and form.think_closer not in rest else "answer"
    thinking = ending == "reasoning_content" or tail.endswith(form.think_opener)
    return "thinking" if thinking else "start"


def _full(tool: dict[str, Any]) -> dict[str, Any]:
    """With the fields that some templates take for granted."""
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    function = tool.get("function", {})
    return {**tool, "function": {**function, **(usual | function)}}
