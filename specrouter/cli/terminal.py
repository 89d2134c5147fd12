"""Text from models and peers, made safe to print."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These would drive the terminal.


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text.replace("\r", ""))
