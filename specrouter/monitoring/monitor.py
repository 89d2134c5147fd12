"""Watches one engine and applies the operator's settings. It lives on the engine's thread."""

import logging
import time
from collections import deque
from dataclasses import replace
from typing import Any, TypedDict

from prometheus_client import Metric

from specrouter.engine.door import Door
from specrouter.engine.events import Stepped
from specrouter.engine.generation import Generation
from specrouter.engine.policy import Policy, parse_speculation
from specrouter.engine.reports import ChainReport, ProfileReport
from specrouter.errors import RequestError
from specrouter.monitoring import metrics, rollout
from specrouter.monitoring.audit import Auditor, AuditReport
from specrouter.monitoring.settings import Save, Settings
from specrouter.monitoring.slo import Slo, SloReport
from specrouter.monitoring.steps import reading_of
from specrouter.names import Chain

log = logging.getLogger(__name__)
request_log = logging.getLogger("specrouter.requests")
step_log = logging.getLogger("specrouter.steps")

_GUARD_EVERY = 100  # Steps. A zone needs as many new ones, and its report reads a thousand.


class RolloutReport(TypedDict):
    share: float
    audit: float
    guard: bool
    guard_tripped: bool
    guard_reason: str | None
    audits: AuditReport


class Monitor:
    def __init__(self, door: Door, settings: Settings, save: Save) -> None:
        self.settings = Settings()
        self._door = door
        self._save = save
        self._metrics = metrics.Metrics()
        self._slo = Slo(door.planner)
        self._auditor = Auditor(door)
        self._open: dict[Generation, tuple[rollout.Trace, Chain]] = {}
        self._arms = {arm: deque[rollout.Trace](maxlen=rollout.KEPT) for arm in (True, False)}
        self._steps = 0
        try:
            self.adopt(settings)
        except RequestError as error:
            log.warning("Dropping the saved pin, which does not fit this pool: %s", error)
            self.adopt(replace(settings, speculation="auto"))
        door.watch(self, self._auditor)

    def change(self, **changes: Any) -> str | None:
        """Applies all of the changes or none, and returns any reason why they were not saved."""
        self.adopt(replace(self.settings, **changes))
        return self._save({name: getattr(self.settings, name) for name in changes})

    def adopt(self, settings: Settings) -> None:
        pin = parse_speculation(settings.speculation, self._door.pool)
        policy = Policy(pin, settings.share, settings.guard_reason)
        if policy != self._door.policy:
            self._slo.forget()
            if not policy.is_off and policy.share < 1:  # A new comparison starts.
                for arm in self._arms.values():
                    arm.clear()
        self._door.steer(policy)
        self.settings = replace(settings, speculation=policy.pin.spelt())

    def stepped(self, event: Stepped) -> None:
        generation, step, now = event.generation, event.step, time.monotonic()
        if event.first:
            self._open[generation] = (
                rollout.Trace(event.may_speculate, now - generation.arrived, now),
                (),
            )
            self._metrics.first_token(generation, now - generation.arrived)
        if event.first or generation not in self._open:
            return
        (trace, chain), reading = (
            self._open[generation],
            reading_of(event, self._door.planner.profile),
        )
        self._open[generation] = trace, step.chain
        self._metrics.step(event, reading, trace.extend(event, now), chain)
        asked = generation.request.speculation
        if (
            not (asked and asked.chain) or asked.is_off
        ):  # One client's poor chain is its own affair.
            self._slo.observe(reading)
        if step_log.isEnabledFor(logging.DEBUG):
            fields = {
                "request": generation.request.name,
                "chain": step.chain,
                "drafted": step.drafted,
            }
            fields |= {"accepted": step.accepted, "tokens": event.tokens, "ms": round(event.ms, 2)}
            step_log.debug("step", extra={"fields": fields})
        self._steps += 1
        if self.settings.guard and self._steps % _GUARD_EVERY == 0:
            self._guard()

    def ended(self, generation: Generation) -> None:
        request, seconds = generation.request, time.monotonic() - generation.arrived
        trace, _ = self._open.pop(generation, (None, ()))
        self._metrics.ended(generation, seconds)
        tokens = trace.tokens + 1 if trace else 0
        fields: dict[str, Any] = {
            "request": request.name,
            "outcome": generation.outcome,
            "tokens": tokens,
        }
        fields |= {"prompt_tokens": len(request.prompt), "seconds": round(seconds, 3)}
        request_log.info("request", extra={"fields": fields})
        if trace and generation.outcome in ("stop", "length"):
            if request.speculation is None and not trace.mixed:  # The share chose its arm.
                trace.thin()
                self._arms[trace.speculates].append(trace)
            if trace.speculates:
                self._auditor.consider(generation, tokens, self.settings.audit)

    def chain(self) -> ChainReport:
        return self._door.chain()

    def profile(self) -> ProfileReport:
        return self._door.profile()

    def slo(self) -> SloReport:
        return self._slo.report(self.settings, self._door.policy.why_off, self._door.band)

    def rollout(self) -> tuple[RolloutReport, list[rollout.Trace]]:
        """With the traces, to be compared off the engine's thread."""
        state = RolloutReport(
            share=self.settings.share,
            audit=self.settings.audit,
            guard=self.settings.guard,
            guard_tripped=self.settings.guard_reason is not None,
            guard_reason=self.settings.guard_reason,
            audits=self._auditor.report(),
        )
        # Load changes, so the arms must cover the same stretch of time.
        since = max(arm[0].last if len(arm) == rollout.KEPT else 0 for arm in self._arms.values())
        return state, [trace for arm in self._arms.values() for trace in arm if trace.last >= since]

    def metrics(self) -> list[Metric]:
        state = metrics.gauges(self._door, self.slo(), self._auditor.differed)
        return [*self._metrics.registry.collect(), *state]

    def _guard(self) -> None:
        if (report := self.slo())["zone"] == "red":
            log.warning("The guard turns speculation off: %s", report["reason"])
            self.change(share=0.0, guard_reason=report["reason"])
