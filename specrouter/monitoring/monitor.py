"""Watches one engine and applies the operator's settings. It lives on the engine's thread."""

import logging
import time
from collections import deque
from dataclasses import replace
from typing import Any, TypedDict

from prometheus_client import Metric

from specrouter.engine.control import EngineControl
from specrouter.engine.events import Stepped
from specrouter.engine.generation import Generation
from specrouter.engine.policy import Policy, parse_speculation
from specrouter.engine.reports import ChainReport, ProfileReport
from specrouter.errors import RequestError
from specrouter.monitoring import metrics, rollout
from specrouter.monitoring.audit import Auditor, AuditReport
from specrouter.monitoring.crowding import Crowding
from specrouter.monitoring.settings import Save, Settings
from specrouter.monitoring.slo import Slo, SloReport, StepKind
from specrouter.monitoring.steps import Reading, reading_of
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
    compared_since: float  # Unix time. A new pin or share starts the comparison of the arms afresh.
    audits: AuditReport


class Monitor:
    def __init__(self, control: EngineControl, settings: Settings, save: Save) -> None:
        self.settings = Settings()
        self._control = control
        self._save = save
        self._metrics = metrics.Metrics()
        self._slo = Slo(control.planner.profile)
        self._crowding = Crowding(control.planner)
        self._crowded: set[Generation] = set()  # Those that have been in too large a batch.
        self._auditor = Auditor(control)
        self._open: dict[Generation, tuple[rollout.Trace, Chain]] = {}
        self._arms = {arm: deque[rollout.Trace](maxlen=rollout.KEPT) for arm in (True, False)}
        self._compared, self._compared_since = Policy(), time.time()  # What the arms ran under.
        self._steps = 0
        try:
            self.adopt(settings)
        except RequestError as error:
            log.warning("Dropping the saved pin, which does not fit this pool: %s", error)
            self.adopt(replace(settings, speculation="auto"))
        control.watch(self, self._auditor)

    def change(self, **changes: Any) -> str | None:
        """Applies all of the changes or none, and returns any reason why they were not saved."""
        self.adopt(self.settings.changed(**changes))
        return self._save({name: getattr(self.settings, name) for name in changes})

    def adopt(self, settings: Settings) -> None:
        pin = parse_speculation(settings.speculation, self._control.pool)
        policy = Policy(pin, settings.share, settings.guard_reason)
        if policy != self._control.policy:
            self._slo.forget()
            for trace, _ in self._open.values():
                trace.excluded = True
        if not policy.is_off and policy != self._compared:
            self._compared, self._compared_since = policy, time.time()
            for arm in self._arms.values():
                arm.clear()
        self._control.steer(policy)
        self.settings = replace(settings, speculation=policy.pin.spelt())

    def stepped(self, event: Stepped) -> None:
        generation, step, now = event.generation, event.step, time.monotonic()
        if event.first:
            trace = rollout.Trace(event.may_speculate, now - generation.arrived, now)
            trace.excluded = self._control.policy.is_off
            self._open[generation] = trace, ()
            self._metrics.first_token(generation, now - generation.arrived)
        if event.first or generation not in self._open:
            return
        (trace, chain), reading = (
            self._open[generation],
            reading_of(event, self._control.planner.profile),
        )
        self._open[generation] = trace, step.chain
        self._metrics.step(event, reading, trace.extend(event, now), chain)
        self._slo.observe(reading, self._kind_of(event, reading))
        if step_log.isEnabledFor(logging.DEBUG):
            fields = {
                "request": generation.request.name,
                "chain": step.chain,
                "drafted": step.result.tree.size,
            }
            fields |= {
                "accepted": step.result.accepted,
                "tokens": event.tokens,
                "ms": round(event.ms, 2),
            }
            step_log.debug("step", extra={"fields": fields})
        self._steps += 1
        if self.settings.guard and self._steps % _GUARD_EVERY == 0:
            self._guard()

    def ended(self, generation: Generation) -> None:
        request, seconds = generation.request, time.monotonic() - generation.arrived
        trace, _ = self._open.pop(generation, (None, ()))
        self._crowded.discard(generation)
        self._metrics.ended(generation, seconds)
        tokens = trace.tokens + 1 if trace else 0
        fields: dict[str, Any] = {
            "request": request.name,
            "outcome": generation.outcome,
            "tokens": tokens,
        }
        fields |= {"prompt_tokens": len(request.prompt), "seconds": round(seconds, 3)}
        if trace:
            fields["cached_tokens"] = max(0, len(request.prompt) - generation.prefilled)
            fields["first_token_seconds"] = round(trace.first_token, 3)
            if trace.seconds:
                fields["tokens_per_second"] = round(trace.tokens / trace.seconds, 1)
        fields["model"] = self._control.pool.spec.name
        request_log.info("request", extra={"fields": fields})
        if trace and generation.outcome in ("stop", "length"):
            if request.speculation is None and not trace.excluded:  # The share chose its arm.
                trace.thin()
                self._arms[trace.speculates].append(trace)
            if trace.speculates:
                self._auditor.consider(generation, tokens, self.settings.audit)

    def chain(self) -> ChainReport:
        return self._control.chain()

    def profile(self) -> ProfileReport:
        return self._control.profile()

    def slo(self) -> SloReport:
        return self._slo.report(self.settings, self._control.policy.why_off)

    def rollout(self) -> tuple[RolloutReport, list[rollout.Trace]]:
        """With the traces, to be compared off the engine's thread."""
        state = RolloutReport(
            share=self.settings.share,
            audit=self.settings.audit,
            guard=self.settings.guard,
            guard_tripped=self.settings.guard_reason is not None,
            guard_reason=self.settings.guard_reason,
            compared_since=self._compared_since,
            audits=self._auditor.report(),
        )
        # Load changes, so the arms must cover the same stretch of time.
        since = max(arm[0].last if len(arm) == rollout.KEPT else 0 for arm in self._arms.values())
        return state, [trace for arm in self._arms.values() for trace in arm if trace.last >= since]

    def metrics(self) -> list[Metric]:
        state = metrics.gauges(self._control, self.slo(), self._auditor.differed)
        return [*self._metrics.registry.collect(), *state]

    def _kind_of(self, event: Stepped, reading: Reading) -> StepKind:
        generation, asked = event.generation, event.generation.request.speculation
        if asked and asked.is_off:
            return StepKind.ASKED_OFF
        # One client's poor chain, or its grammar that takes no drafts, must not stop the others.
        grammar = generation.chooser.sampler.constraint
        restricted = (asked and asked.chain) or (grammar and not grammar.takes_drafts)
        if restricted or not event.may_speculate:
            return StepKind.OTHER
        if self._crowding.is_crowded(
            asked or self._control.policy.pin, generation.band, event.load
        ):
            if not event.load.other_rows:
                self._crowded.add(generation)
            return StepKind.CROWDED
        # Its drafters fell behind in that batch, and may be too far behind to start now.
        behind = generation in self._crowded and not reading.drafted
        return StepKind.CROWDED if behind else StepKind.JUDGED

    def _guard(self) -> None:
        if (report := self.slo())["zone"] == "red":
            log.warning("The guard turns speculation off: %s", report["reason"])
            self.change(share=0.0, guard_reason=report["reason"])
