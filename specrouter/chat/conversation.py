"""What a client has said and asked for, and how that becomes a model's prompt."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specrouter.chat import history
from specrouter.chat.described import Description
from specrouter.chat.formats.format import ChatFormat, Messages, Stage, Tools
from specrouter.chat.formats.known import format_of
from specrouter.chat.formats.smollm2 import SMOLLM2
from specrouter.chat.habits import Habits, habits_of
from specrouter.chat.turn import Calling, Turn, tail_of
from specrouter.errors import RequestError
from specrouter.models.markers import each_text, whole_characters
from specrouter.models.tokenizer import Ending, Tokenizer

log = logging.getLogger(__name__)

_OLDER_SWITCH = re.compile(r"(?<![.\w])thinking is (not )?defined")
_SWITCH = re.compile(rf"\benable_thinking\b|\breasoning_effort\b|{_OLDER_SWITCH.pattern}")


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

    def turn(self, tokenizer: Tokenizer, most: int) -> Turn:
        """Its prompt is whole or, if that has more than `most` tokens, only some more than that."""
        habits, template = habits_of(tokenizer), tokenizer.chat_template
        form, description, told = self._format(tokenizer, habits)
        given = [history.plain(self.messages), self.tools, self._variables(template)]
        messages, tools, variables = each_text(given, whole_characters)
        messages, ending = self._ending(messages)
        messages = history.fitted(messages, tools, form, habits, told)
        tools = [] if told else tools
        try:
            prompt = tokenizer.encode_chat(messages, variables, tools, most, ending)
        except RequestError:
            messages, tools = history.strictly_fitted(messages, habits), list(map(_full, tools))
            prompt = tokenizer.encode_chat(messages, variables, tools, most, ending)

        stage, warnings = _stage(form, ending, messages[-1], tail_of(tokenizer, prompt)), []
        if stage == "thinking" and ending == "turn" and variables.get("enable_thinking") is False:
            prompt += tokenizer.encode(f"{form.think_closer}\n\n", most, False)
            stage = "start"
        elif self._thinks not in (None, form.think_opener in template) and not _SWITCH.search(
            template
        ):
            warnings.append("reasoning: this model's chat template has no setting for it")
        return Turn(tokenizer, prompt, form, stage, self.calling, description, tuple(warnings))

    def _format(
        self, tokenizer: Tokenizer, habits: Habits
    ) -> tuple[ChatFormat, Description | None, bool]:
        """With any description that reads the answer, and whether the model must be told of tools
        in words because its own way to call them is not known."""
        form, description = format_of(tokenizer.chat_template, habits), _description(tokenizer)
        told = form is SMOLLM2
        # transformers would read a known format alike, but hold each call back until it is whole.
        if not description or (not told and description.agrees_with(form)):
            return form, None, told
        form = description.with_thinking(form)
        if self.calling.is_enforced:  # A grammar can be written only for a known format.
            return form, None, told
        has_its_own = "tool_calls" in description.fields and habits.tools and habits.calls
        return form, description, told and not has_its_own

    @property
    def _thinks(self) -> bool | None:
        return self.effort != "none" if self.effort and self.think is None else self.think

    def _variables(self, template: str) -> dict[str, Any]:
        own: dict[str, Any] = {"reasoning_effort": self.effort} if self.effort else {}
        if self._thinks is not None:
            own["enable_thinking"] = self._thinks
            own |= {"thinking": self._thinks} if _OLDER_SWITCH.search(template) else {}
        return own | dict(self.variables or {})

    def _ending(self, messages: Messages) -> tuple[Messages, Ending]:
        if not self.continues:
            return messages, "turn" if self.opens_turn else "nothing"
        last = messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RequestError(
                "only an assistant's message with no calls can be continued", "messages"
            )
        if last["content"] or "reasoning_content" in last:
            return messages, "content" if last["content"] else "reasoning_content"
        return messages[:-1] or messages, "turn"


def _description(tokenizer: Tokenizer) -> Description | None:
    try:
        return tokenizer.response_template and Description(tokenizer.response_template)
    except (ValueError, TypeError, AttributeError) as error:
        log.warning("Ignoring the model's response_template: %s", error)
        tokenizer.response_template = None
        return None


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
