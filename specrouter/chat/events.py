"""What a chat answer consists of, in the order in which it streams. An API encodes these."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolUse:
    """A call begins."""

    index: int  # Among the answer's calls.
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of a call's JSON."""

    index: int
    text: str


@dataclass(frozen=True)
class End:
    reason: str  # "stop", "length" or "calls"


Event = Text | Reasoning | ToolUse | Arguments | End


def append(events: list[Event], event: Event) -> None:
    """Neighbours of one kind of text are joined."""
    last = events[-1] if events else None
    if isinstance(event, Text | Reasoning | Arguments) and isinstance(last, type(event)):
        events[-1] = replace(event, text=last.text + event.text)
    else:
        events.append(event)
