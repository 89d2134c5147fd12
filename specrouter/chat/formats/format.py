"""What describes one family's format."""

from collections.abc import Callable
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]]  # As templates take them: {"type": "function", "function": {...}}.


class ChatFormat(NamedTuple):
    suits: Callable[[str], bool]  # Given a chat template that has a place for tools.
    opener: str  # Of calls. With none, an answer is a call if it starts as one.
    closer: str
    key: str  # Of the arguments.
    one: str  # Lark for one call and for several, from `opener`, `closer` and `call`.
    several: str
    # If the template cannot render tools, calls and results: puts them in the messages' text.
    write_out: Callable[[Messages, Tools], Messages] | None = None
