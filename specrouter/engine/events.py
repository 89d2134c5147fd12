"""What the engine tells those who watch it, on its own thread."""

from dataclasses import dataclass
from typing import Protocol

from specrouter.engine.generation import Generation
from specrouter.routing.cost import Load
from specrouter.speculation.step import Step


@dataclass(frozen=True)
class Stepped:
    """A request has taken a step, and its tokens are sent."""

    generation: Generation
    step: Step
    tokens: int  # Those sent. A stop may have cut the step short.
    first: bool
    may_speculate: bool
    load: Load
    ms: float  # The request's share of the passes since its last step.
    round_speculation_ms: float  # What all the round's speculation took, whoever it was for.


class Observer(Protocol):
    def stepped(self, event: Stepped) -> None: ...

    def ended(self, generation: Generation) -> None:
        """It finished, failed or was cancelled."""


class Chore(Protocol):
    """Work for an idle engine."""

    def is_due(self, idle: bool) -> bool: ...

    def advance(self, idle: bool) -> None: ...
