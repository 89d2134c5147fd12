"""Finds the prompt in one entry of a data set, or in one row of a table."""

import json
from dataclasses import dataclass
from typing import Any

# Where an entry has several of these, the first counts. Alpaca's `text` holds the answer too.
_CONVERSATIONS = ("messages", "conversations", "conversation", "turns", "contents")
_TEXTS = ("prompt", "instruction", "question", "query", "problem", "input", "text", "content")
_SPELLINGS = {
    "prompts": "prompt",
    "prompt_text": "prompt",
    "user_prompt": "prompt",
    "questions": "question",
    "queries": "query",
    "inputs": "input",
    "user_input": "input",
    "user_message": "input",
    "texts": "text",
    "message": "content",
    "system_prompt": "system",
    "system_message": "system",
}
_MATERIAL = ("input", "context")  # What an instruction or a question is about.
_ENVELOPES = ("body", "params", "request", "row")  # Of the batch APIs, and the hub's viewer.
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    "developer": "system",
}

Entries = list[tuple[str, Any]]  # Each with its place in its file.

PROMPT_KEYS = (*_CONVERSATIONS, *_TEXTS, "chosen", "user")
USUAL_KEYS = "prompt, question, instruction, text, turns, messages or conversations"


@dataclass(frozen=True)
class Sample:
    messages: list[dict[str, str]]  # Up to the turn that the model is to answer.
    category: str = ""


def key_of(written: str) -> str:
    key = "_".join(written.lower().replace("-", " ").strip(" :\xa0").split())
    return _SPELLINGS.get(key, key)


def is_turn(entry: Any) -> bool:
    keys = set(map(key_of, entry)) if isinstance(entry, dict) else set()
    return "role" in keys or keys >= {"from", "value"}


def sample_of(entry: Any, doubts: set[str]) -> Sample:
    """With no messages if the user says nothing. Choices that may be wrong are added to `doubts`.

    An entry of no known shape raises whatever reading it does.
    """
    fields = _fields(entry)
    present = (key for key in PROMPT_KEYS if key in fields)
    key, *others = sorted(present, key=lambda key: _is_unlikely(key, fields[key]))
    value = fields[key]
    if key in _CONVERSATIONS and isinstance(value, str) and value.startswith("["):
        value = json.loads(value)  # A table's cell.
    if isinstance(value, list) and all(map(is_turn, value)):
        messages = [_message(_keyed(turn)) for turn in value]
        roles = {message["role"] for message in messages}
        if "user" not in roles and (unknown := roles - {"assistant", "system", "tool"}):
            doubts.add(f"the role {min(unknown)!r:.40} is unknown; call the asker user or human")
    else:
        text = _text(value[0] if key in _CONVERSATIONS and isinstance(value, list) else value)
        given = [fields.get(name) for name in _MATERIAL if name != key and text.strip()]
        about = [part for part in given if isinstance(part, str) and part.strip() != text.strip()]
        role = _role(fields) if is_turn(fields) else "user"
        role = role if role in ("assistant", "system") else "user"
        messages = [{"role": role, "content": "\n\n".join(filter(str.strip, [text, *about]))}]
        for other in others:
            if other in _TEXTS and other not in _MATERIAL and fields[other]:
                doubts.add(f"entries have both {key} and {other}, and {other} is left out")
    system = _text(fields.get("system") or fields.get("instructions"))
    if system.strip() and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    while messages and not (messages[-1]["role"] == "user" and messages[-1]["content"].strip()):
        messages.pop()
    return Sample(messages, str(fields.get("category") or "").strip())


def _is_unlikely(key: str, value: Any) -> bool:
    """A conversation's id or its count of turns, or material that was left empty."""
    if key in _CONVERSATIONS:
        return not (value and (isinstance(value, list) or str(value).startswith("[")))
    return key in _MATERIAL and not value


def _fields(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        return {"messages" if isinstance(entry, list) else "prompt": entry}
    fields = _keyed(entry)
    for name in _ENVELOPES:
        if isinstance(fields.get(name), dict):
            fields |= _keyed(fields.pop(name))
    # A data set that mixes shapes has null under the keys of the others.
    filled = {key: value for key, value in fields.items() if value is not None}
    return filled if filled.keys() & PROMPT_KEYS else fields


def _message(turn: dict[str, Any]) -> dict[str, str]:
    content = next(filter(None, map(turn.get, ("content", "value", "text", "parts"))), "")
    return {"role": _role(turn), "content": _text(content)}


def _role(turn: dict[str, Any]) -> str:
    role: str = (turn.get("role") or turn.get("from") or "user").strip().lower()
    return _ROLES.get(role, role)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = [content] if isinstance(content, dict) else content
    return "\n".join(part["text"] for part in parts)


def _keyed(entry: dict[str, Any]) -> dict[str, Any]:
    return {key_of(key): value for key, value in entry.items()}
