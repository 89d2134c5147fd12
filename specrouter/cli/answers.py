"""What `generate` and `chat` need of whatever answers them."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Piece:
    """What one step adds. Only the last has a reason and chains."""

    text: str
    thinking: str = ""
    proposers: Sequence[tuple[str, str]] = ()  # For each token: the level, and its text.
    finish_reason: str | None = None
    chains: Sequence[Any] = ()  # As in `metrics.speculative_decoding`.


class Answerer(Protocol):
    name: str

    @property
    def can_chat(self) -> bool: ...

    def stream(self, prompt: str | Messages) -> Generator[Piece, None, None]:
        """Closing it cancels the rest of the answer."""
