"""Decodes a sample of speculated answers again on the target alone, while the engine is idle."""

import logging
import random
from collections import deque
from dataclasses import replace
from typing import TypedDict

from specrouter.engine.control import EngineControl
from specrouter.engine.generation import Generation
from specrouter.engine.request import Output, Request, Speculation
from specrouter.errors import SpecRouterError

log = logging.getLogger(__name__)

_WAITING = 16  # Answers kept for a pause. A busy server has none, and must not hoard them.


class Difference(TypedDict):
    request: str
    position: int


class AuditReport(TypedDict):
    promise: str
    checked: int
    differed: int
    differences: list[Difference]  # The latest.


class Auditor:
    def __init__(self, control: EngineControl) -> None:
        self.checked = 0
        self.differed = 0
        self._control = control
        self._differences: deque[Difference] = deque(maxlen=20)
        self._waiting: deque[tuple[Request, list[int]]] = deque()

    def consider(self, generation: Generation, answer: int, share: float) -> None:
        """`answer` is how many tokens were sent."""
        request, pool = generation.request, self._control.pool
        repeatable = request.sampling.greedy or pool.promise != "in distribution"
        if repeatable and len(self._waiting) < _WAITING and random.random() < share:
            tokens = generation.transcript.tokens[len(request.prompt) :][:answer]
            again = replace(request, speculation=Speculation((pool.target,)), background=True)
            self._waiting.append((again, tokens))

    def is_due(self, idle: bool) -> bool:
        return idle and bool(self._waiting)

    def advance(self, idle: bool) -> None:
        """A request that arrives cancels this, and it starts again at the next pause."""
        (request, expected), tokens = self._waiting[0], list[int]()

        def listen(output: Output | SpecRouterError) -> None:
            if isinstance(output, SpecRouterError):
                self._waiting.popleft()
                return
            tokens.extend(output.token_ids)
            if output.finish_reason:
                self._waiting.popleft()
                self._judge(request, expected, tokens)

        self._control.add(request, listen)

    def report(self) -> AuditReport:
        return {
            "promise": self._control.pool.promise,
            "checked": self.checked,
            "differed": self.differed,
            "differences": list(self._differences),
        }

    def _judge(self, request: Request, served: list[int], alone: list[int]) -> None:
        self.checked += 1
        if served != alone:
            same = (a == b for a, b in zip([*served, -1], [*alone, -2], strict=False))
            position = list(same).index(False)
            self.differed += 1
            self._differences.append({"request": request.name, "position": position})
            log.warning("The audit of %s differs at token %d", request.name, position)
