"""What a chat template does with each kind of message, found by trying it."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from specrouter.errors import RequestError
from specrouter.models.tokenizer import Tokenizer

_SOUGHT = "sought_words"
_ID = "call00001"


class Habits(NamedTuple):
    """Whether it shows each of these. Many a template drops in silence what it has no place for."""

    system: bool
    later_system: bool  # After the first message, and in its place.
    lone_system: bool  # With no other message. Any tools must be shown too.
    tools: bool
    calls: bool
    results: bool


_known: WeakKeyDictionary[Tokenizer, Habits] = WeakKeyDictionary()


def habits_of(tokenizer: Tokenizer) -> Habits:
    if tokenizer not in _known:
        _known[tokenizer] = _try_out(tokenizer)
    return _known[tokenizer]


def _try_out(tokenizer: Tokenizer) -> Habits:
    def shows(*messages: dict[str, Any], tool: str | None = None, after: str = "") -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        function = {"name": tool, "description": "A tool.", "parameters": parameters}
        tools = [{"type": "function", "function": function}] if tool else None
        try:
            text = tokenizer.render_chat(messages, None, tools)
        except RequestError:
            return False
        return _SOUGHT in text[text.find(after) :]

    def said(role: str, text: str = "Words.") -> dict[str, Any]:
        return {"role": role, "content": text}

    def exchange(argument: str, result: str) -> list[dict[str, Any]]:
        function = {"name": "f", "arguments": {"a": argument}}
        call = {"tool_calls": [{"id": _ID, "type": "function", "function": function}]}
        answer = said("tool", result) | {"tool_call_id": _ID, "name": "f"}
        return [said("user"), said("assistant", "") | call, answer]

    user, system = said("user"), said("system", _SOUGHT)
    tools = shows(user, tool=_SOUGHT)
    return Habits(
        system=shows(system, user),
        later_system=shows(said("system"), system, user)
        and shows(user, said("assistant", "Earlier."), system, user, after="Earlier."),
        lone_system=shows(system) and shows(said("system"), tool=_SOUGHT) == tools,
        tools=tools,
        calls=shows(*exchange(_SOUGHT, "b"), tool="f"),
        results=shows(*exchange("a", _SOUGHT), tool="f"),
    )
