"""What a chat template does with each kind of message, found by trying it."""

import json
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from specrouter.errors import RequestError
from specrouter.models.tokenizer import Tokenizer

_SOUGHT, _RESULT, _WORDS = "sought_words", "sought_result", "Some words."
_ID = "call00001"
SAMPLE_CALL = "f", {"a": _SOUGHT}


class Capabilities(NamedTuple):
    """Whether it shows each of these. Many a template drops in silence what it has no place for."""

    system: bool
    later_system: bool  # After the first message, and in its place.
    lone_system: bool  # With no other message. Any tools must be shown too.
    tools: bool
    calls: bool
    results: bool
    arguments_as_text: bool  # It shows a call's arguments only if they are already JSON.
    written_call: str  # What it writes from SAMPLE_CALL on.


_known: WeakKeyDictionary[Tokenizer, Capabilities] = WeakKeyDictionary()


def capabilities_of(tokenizer: Tokenizer) -> Capabilities:
    if tokenizer not in _known:
        _known[tokenizer] = _try_out(tokenizer)
    return _known[tokenizer]


def _try_out(tokenizer: Tokenizer) -> Capabilities:
    def render(*messages: dict[str, Any], tool: str | None = None) -> str:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        function = {"name": tool, "description": "A tool.", "parameters": parameters}
        tools = [{"type": "function", "function": function}] if tool else None
        try:
            return tokenizer.render_chat(messages, None, tools)
        except RequestError:
            return ""

    def shows(*messages: dict[str, Any], tool: str | None = None, after: str = "") -> bool:
        text = render(*messages, tool=tool)
        return _SOUGHT in text[text.find(after) :]

    def after_question(*messages: dict[str, Any]) -> str:
        return render(user, *messages, tool=name).rpartition(_WORDS)[2]

    def exchange(arguments: Any) -> str:
        function = {"name": name, "arguments": arguments}
        call = {"tool_calls": [{"id": _ID, "type": "function", "function": function}]}
        answer = _said("tool", _RESULT) | {"tool_call_id": _ID, "name": name}
        return after_question(_said("assistant", "") | call, answer).removeprefix(after_question())

    user, system, (name, arguments) = _said("user"), _said("system", _SOUGHT), SAMPLE_CALL
    tools = shows(user, tool=_SOUGHT)
    with_object, with_text = exchange(arguments), exchange(json.dumps(arguments))
    as_text = _SOUGHT in with_text and (_SOUGHT not in with_object or str(arguments) in with_object)
    written = with_text if as_text else with_object
    return Capabilities(
        system=shows(system, user),
        later_system=shows(_said("system"), system, user)
        and shows(user, _said("assistant", "Earlier."), system, user, after="Earlier."),
        lone_system=shows(system) and shows(_said("system"), tool=_SOUGHT) == tools,
        tools=tools,
        calls=_SOUGHT in written,
        results=_RESULT in written,
        arguments_as_text=as_text,
        written_call=written,
    )


def _said(role: str, text: str = _WORDS) -> dict[str, Any]:
    return {"role": role, "content": text}
