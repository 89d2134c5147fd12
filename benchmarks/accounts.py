"""Where an arm's time goes while it decodes."""

import time
from collections import Counter
from typing import Any

from benchmarks.race import Entrant
from specrouter.engine.events import Stepped
from specrouter.models.executor import Span
from specrouter.speculation.driver import Call

PARTS = FIRST_ROWS, ACCEPTED, REJECTED, DRAFTING, CATCH_UP, PROBES, PLANNING, REST = (
    "Target's first rows",
    "Its accepted rows",
    "Its rejected rows",
    "Drafting",
    "Catch-up and switching",
    "Probes",
    "Planning",
    "The rest",
)


class Account:
    """A pass's time includes the sampling after it. The profile's curve divides it among rows."""

    def __init__(self, arm: Entrant) -> None:
        self._arm, self._ms, self._further_ms = arm, Counter[str](), 0.0
        scheduler = arm.scheduler
        timed, assign = scheduler.meter.timed, scheduler.assigner.assign

        def timed_pass(calls: list[tuple[Call, list[Span]]], ms: float) -> None:
            if arm.progress:
                self._divide(calls, ms)
            timed(calls, ms)

        def timed_plan(*arguments: Any) -> Any:
            began, assigned = time.perf_counter(), assign(*arguments)
            self._ms[PLANNING] += 1000 * (time.perf_counter() - began) * bool(arm.progress)
            return assigned

        scheduler.meter.timed = timed_pass  # type: ignore[method-assign]
        scheduler.assigner.assign = timed_plan  # type: ignore[method-assign,assignment]
        scheduler.observers.append(self)

    def ms_per_token(self) -> list[float]:
        """For each of PARTS."""
        ms = Counter({**self._ms, PROBES: self._arm.scheduler.prober.spent_ms})
        ms[REST] = 1000 * sum(self._arm.seconds) - ms.total()  # type: ignore[assignment]
        return [ms[part] / sum(self._arm.tokens) for part in PARTS]

    def stepped(self, event: Stepped) -> None:
        result = event.step.result
        accepted_ms = self._further_ms * result.accepted / max(1, result.tree.size)
        self._ms.update({ACCEPTED: accepted_ms, REJECTED: self._further_ms - accepted_ms})
        self._further_ms = 0

    def ended(self, _: object) -> None:
        pass

    def _divide(self, calls: list[tuple[Call, list[Span]]], ms: float) -> None:
        [(call, spans)], profile = calls, self._arm.scheduler.profile
        rows, is_target = sum(len(span.tokens) for span in spans), call.model == profile.target
        # A drafter is one row behind after a step whose every token was accepted.
        usual = 1 if is_target else min(rows, sum(span.wanted for span in spans) + 1)
        usual_ms, whole_ms = (
            float(profile.pass_ms(call.model, n, call.end, n * call.end)) for n in (usual, rows)
        )
        first_ms = ms * usual_ms / whole_ms if call.wanted else 0
        if is_target:
            self._ms.update({FIRST_ROWS: first_ms})
            self._further_ms = ms - first_ms
        else:
            self._ms.update({DRAFTING: first_ms, CATCH_UP: ms - first_ms})
