"""Reads an answer as the checkpoint's own `response_template` describes it, with transformers."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from specrouter.chat.events import Event
from specrouter.chat.formats.format import REASONING_FIELDS, ChatFormat
from specrouter.chat.parser import FormatParser
from specrouter.chat.reader import Reader
from specrouter.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)  # Raised for a malformed call.


class Description:
    def __init__(self, template: Mapping[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.compiled = load_response_template(dict(template))
        self.fields: Mapping[str, Any] = template["fields"]
        written = json.dumps(self.fields, ensure_ascii=False)
        self.text = written.replace("\\", "")  # It holds every marker, as it is spelt.
        self.openers = [text for field in self.fields.values() if (text := _fixed(field, "open"))]
        self._thinking: Any = next(filter(None, map(self.fields.get, REASONING_FIELDS)), {})

    def agrees_with(self, form: ChatFormat) -> bool:
        return form.opener in self.text and (not self._thinking or form.think_closer in self.text)

    def with_thinking(self, form: ChatFormat) -> ChatFormat:
        """The format with this checkpoint's markers of thinking, where those are fixed text."""
        opener, closer = (_fixed(self._thinking, side) for side in ("open", "close"))
        if not (opener and closer):
            return form
        return replace(form, think_opener=opener, think_closer=closer)


_known: WeakKeyDictionary[Tokenizer, Description | None] = WeakKeyDictionary()


def description_of(tokenizer: Tokenizer) -> Description | None:
    if tokenizer not in _known:
        template = tokenizer.response_template
        try:
            _known[tokenizer] = Description(template) if template else None
        except (ValueError, TypeError, AttributeError) as error:
            log.warning("Ignoring the model's response_template: %s", error)
            _known[tokenizer] = None
    return _known[tokenizer]


class DescribedParser:
    """Text and thinking stream. A call is known only once it is whole.

    The text goes on to `form`, which finds any calls in the form that the model was told to use.
    """

    def __init__(
        self,
        description: Description,
        prompt: str,
        tools: list[Any],
        form: ChatFormat,
        reader: Reader,
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._regions: Any = None  # With none, the rest is text.
        with suppress(*_UNREADABLE):
            self._regions = ResponseParser(description.compiled, prompt, tools=tools)
        self._reader = reader
        self._think_closer = form.think_closer
        self._text = FormatParser(form, reader, "answer")
        self._events: list[Event] = []
        self._unclaimed = ""  # Since the last thing that was passed on.
        self._answered = False
        self._gap: str | None = None  # Line breaks that wait for more text. None before any text.

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        self._unclaimed += text
        try:
            for region in self._regions.feed(text) if self._regions else ():
                self._hear(region)
            for region in self._regions.finalize()[1] if self._regions and finish_reason else ():
                self._hear(region)
        except _UNREADABLE:
            self._regions = None
        # A grammar's answer lacks any marker that would open the text.
        if not self._regions or (finish_reason == "stop" and not self._answered):
            self._say(self._unclaimed)
            self._unclaimed = ""
        self._events += self._text.feed("", finish_reason)
        events, self._events = self._events, []
        return events

    def _hear(self, region: dict[str, Any]) -> None:
        field = region["field"]
        if region["type"] == "region_close":
            self._gap = None
            if field == "tool_calls":
                self._call(region["value"])
            elif field in REASONING_FIELDS:
                _, closed, rest = self._unclaimed.rpartition(self._think_closer)
                self._unclaimed = rest.lstrip() if closed else ""
        elif region["type"] == "region_chunk" and field != "tool_calls":
            text = region["text"].lstrip("\n") if self._gap is None else self._gap + region["text"]
            if body := text.rstrip("\n"):
                self._unclaimed = self._unclaimed.rpartition(region["text"])[2]
                (self._reader.think if field in REASONING_FIELDS else self._say)(body)
            self._gap = text[len(body) :] if text else self._gap

    def _say(self, text: str) -> None:
        self._events += self._text.feed(text)
        self._answered |= bool(text)

    def _call(self, value: Any) -> None:
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, dict) else None
            function = function if isinstance(function, dict) else {}
            if not self._reader.call(function.get("name"), function.get("arguments")):
                self._say(self._unclaimed)
            self._answered, self._unclaimed = True, ""


def _fixed(field: Mapping[str, Any], side: str) -> str:
    if isinstance(literal := field.get(side), str):
        return literal.strip()
    pattern = re.sub(r"\\[sn][*?]", "", field.get(f"{side}_pattern", ""))
    return "" if re.search(r"(?<!\\)[(\[|*+?.$]|\\\w", pattern) else pattern.replace("\\", "")
