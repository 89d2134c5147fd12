"""Thinking that a client asks not to be shown travels in its block's signature.

The client sends that back, so the model still has its thoughts in the next step of a loop of calls.
"""

from base64 import b64decode, b64encode
from contextlib import suppress

from specrouter.server.apis.conversations import Part

_PREFIX = "thinking:"


def signature_with(thinking: str) -> str:
    return _PREFIX + b64encode(thinking.encode()).decode()


def with_its_thinking(part: Part) -> Part:
    signature = (part.model_extra or {}).get("signature")
    if part.type == "thinking" and isinstance(signature, str) and signature.startswith(_PREFIX):
        with suppress(ValueError):
            return Part(type="thinking", thinking=b64decode(signature[len(_PREFIX) :]).decode())
    return part
