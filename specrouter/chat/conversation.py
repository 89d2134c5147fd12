"""A conversation in one model's format: its prompt, the grammar of its calls, and its parser."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from specrouter.chat import reasoning
from specrouter.chat.formats.format import ChatFormat, Messages, Tools
from specrouter.chat.formats.known import format_of
from specrouter.chat.parser import Parser
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.json_schema import lark_for_schema


@dataclass(frozen=True)
class Conversation:
    tokenizer: Tokenizer
    messages: Messages
    variables: dict[str, Any] | None = None  # For the template.
    tools: Tools = field(default_factory=list)  # Those that the model is told of,
    callable: Tools = field(default_factory=list)  # and those that it may call.
    several: bool = True  # Whether it may make more than one call.

    @cached_property
    def format(self) -> ChatFormat:
        return format_of(self.tokenizer.chat_template)

    def prompt(self, most: int) -> list[int]:
        """All of its tokens or, if there are more than `most`, only some more than that."""
        messages, tools = self.messages, self.tools
        if self.format.write_out:
            messages, tools = self.format.write_out(messages, tools), []
        return self.tokenizer.encode_chat(messages, self.variables, tools, most)

    def calls_in_lark(self) -> str:
        """Defines the rule `calls`."""
        form = self.format
        rules = [f"calls: {form.several if self.several else 'one'}", f"one: {form.one}"]
        if form.opener:
            rules.append(f"opener: {self.tokenizer.in_lark(form.opener)}")
            rules.append(f"closer: {self.tokenizer.in_lark(form.closer)}")
        rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(self.callable))))
        for i, function in enumerate(tool["function"] for tool in self.callable):
            head = json.dumps(f'{{"name": "{function["name"]}", "{form.key}": ', ensure_ascii=False)
            schema = function.get("parameters") or {"additionalProperties": False}
            rules.append(f'call_{i}: {head} arguments_{i} "}}"')
            rules.append(f"arguments_{i}: {lark_for_schema({'type': 'object', **schema}, 'tools')}")
        return "\n".join(rules)

    def parser(self, prompt: list[int]) -> Parser:
        names = {tool["function"]["name"] for tool in self.callable}
        return Parser(self.format, names, self.several, reasoning.is_open(self.tokenizer, prompt))
