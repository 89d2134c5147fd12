"""Which replica takes a request."""

import hashlib
import json
from collections.abc import Mapping

from specrouter.server.apis.conversations import BILLING_LINE

_PREFIX = 512  # Characters. Prompts that share this many go to one replica.
_SLACK = 4  # Requests beyond 1.25 times the mean load, before a replica is passed over.
# Of every API, in the order in which they enter a prompt.
_PROMPT_FIELDS = (
    "system",
    "instructions",
    "input_extra",
    "input_prefix",
    "prompt",
    "messages",
    "input",
)


def prefix_of(body: bytes) -> bytes:
    try:
        fields = json.loads(body)
        if isinstance(text := fields.get("input"), str):  # Its next turn will send it as an item.
            fields["input"] = [{"role": "user", "content": text}]
        given = [fields[name] for name in _PROMPT_FIELDS if fields.get(name)]
    except (ValueError, AttributeError):
        return b""
    return "".join(map(_start_of, given))[:_PREFIX].encode()


def _start_of(prompt: object) -> str:
    if isinstance(prompt, list) and isinstance(prompt[0], dict):
        # Later turns come after the first user message, and must not move the conversation.
        roles = [isinstance(turn, dict) and turn.get("role") == "user" for turn in prompt]
        prompt = prompt[: roles.index(True) + 1 if any(roles) else None]
    # Enough for a whole prefix to be left without the billing line.
    start = prompt[: 2 * _PREFIX] if isinstance(prompt, str | list) else prompt
    return BILLING_LINE.sub("", json.dumps(start, sort_keys=True), count=1)


def ranked(prefix: bytes, loads: Mapping[int, int]) -> list[int]:
    """The replicas in the order to try them. Losing one moves only the prefixes that it had."""
    most = 1.25 * sum(loads.values()) / max(1, len(loads)) + _SLACK
    return sorted(
        loads, key=lambda i: (loads[i] > most, hashlib.sha256(b"%d " % i + prefix).digest())
    )
