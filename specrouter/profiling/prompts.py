"""Prompt files: plain text, JSON Lines, Spec-Bench, ShareGPT or OpenAI messages."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError
from specrouter.files import read_text

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_TEXT_KEYS = ("prompt", "text", "question", "instruction", "content")


@dataclass(frozen=True)
class Sample:
    messages: list[dict[str, str]]  # Up to the turn that the model is to answer.
    category: str = ""


def read_prompts(path: Path) -> list[Sample]:
    """JSON if the file's name or its first character says so, and otherwise a prompt to a line."""
    text = read_text(path)
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        entries = _json_entries(path, text, lines)
    else:
        entries = [(f"line {n}", line.strip()) for n, line in lines]
    samples = []
    for place, entry in entries:
        try:
            samples.append(_sample(entry))
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise SetupError(
                f"{path}, {place}: no prompt here; give a string, or an object with prompt, "
                "turns, messages or conversations"
            ) from error
    asked = [sample for sample in samples if sample.messages]
    if not asked:
        raise SetupError(f"{path} holds no prompts")
    if skipped := len(samples) - len(asked):
        log.warning("%s: skipping %d conversations in which the user says nothing", path, skipped)
    return asked


def _json_entries(path: Path, text: str, lines: list[tuple[int, str]]) -> list[tuple[str, Any]]:
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        by_line = error.msg.startswith("Extra data") or all(line[0] == "{" for _, line in lines)
        if lines and not by_line:
            raise SetupError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    else:
        entries = whole if isinstance(whole, list) and not _is_conversation(whole) else [whole]
        return [(f"entry {n}", entry) for n, entry in enumerate(entries, 1)]
    entries = []
    for n, line in lines:
        try:
            entries.append((f"line {n}", json.loads(line)))
        except json.JSONDecodeError as error:
            raise SetupError(f"{path}, line {n}: not valid JSON: {error.msg}") from error
    return entries


def _is_conversation(entries: list[Any]) -> bool:
    return bool(entries) and isinstance(entries[0], dict) and "role" in _lowered(entries[0])


def _sample(entry: Any) -> Sample:
    if not isinstance(entry, dict):
        entry = {"messages" if isinstance(entry, list) else "prompt": entry}
    entry = _lowered(entry)
    if (turns := entry.get("messages", entry.get("conversations"))) is not None:
        messages = [_message(_lowered(turn)) for turn in turns]
        while messages and not (messages[-1]["role"] == "user" and messages[-1]["content"].strip()):
            messages.pop()
    else:
        texts = entry.get("turns") or [entry[key] for key in _TEXT_KEYS if key in entry]
        messages = [
            _message({"role": "user", "content": texts if isinstance(texts, str) else texts[0]})
        ]
    if messages and not messages[-1]["content"].strip():
        raise ValueError("an empty prompt")
    return Sample(messages, str(entry.get("category") or ""))


def _message(turn: dict[str, Any]) -> dict[str, str]:
    role = (turn.get("role") or turn["from"]).strip().lower()
    content = turn.get("content") or turn.get("value") or ""
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content)
    return {"role": _ROLES.get(role, role), "content": content}


def _lowered(entry: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in entry.items()}
