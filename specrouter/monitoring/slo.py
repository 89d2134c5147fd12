"""Whether speculation pays just now, and whether a pair's acceptance has drifted."""

import time
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from statistics import fmean
from typing import TypedDict

from specrouter.monitoring.settings import Settings
from specrouter.monitoring.steps import Reading
from specrouter.routing.cost import Load
from specrouter.routing.planner import Planner

ZONES = ("unknown", "standby", "green", "yellow", "red")  # The worst last.

# The window must span several answers, or one hard answer would trip the guard.
_STEPS, _FEWEST_STEPS, _MEMORY_S = 1000, 100, 900
_BUSY = 1.5  # Requests in the mean batch.
_PAYS = 1.2  # A smaller speed-up is within the noise of the window.
_SETTLED, _FEWEST_OUTCOMES = 300, 100  # Outcomes behind a reference, and behind a drift from it.
_POINT_S, _POINTS = 10, 180  # The live page's half hour of history.


class Drift(TypedDict):
    drafter: str
    verifier: str
    temperature: float
    reference: float
    acceptance: float


class Moment(TypedDict):
    time: float
    tokens_per_second: float
    acceptance: float | None


class SloReport(TypedDict):
    zone: str
    reason: str
    acceptance: float | None
    speedup: float | None
    steps: int
    acceptance_by_context: dict[str, float | None]
    drift: list[Drift]
    thresholds: dict[str, float]
    history: list[Moment]


class Slo:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._readings: deque[Reading] = deque(maxlen=_STEPS)
        self._history: deque[list[float]] = deque(maxlen=_POINTS)
        self._references: dict[tuple[str, str, float], float] = {}
        self.drift(Settings())

    def observe(self, reading: Reading) -> None:
        self._readings.append(reading)
        moment = time.time() // _POINT_S * _POINT_S
        if not self._history or self._history[-1][0] != moment:
            self._history.append([moment, 0, 0, 0, 0])
        for i, value in enumerate(
            (reading.tokens, reading.ms, reading.accepted, reading.rejections), 1
        ):
            self._history[-1][i] += value

    def forget(self) -> None:
        """What was seen under other settings says nothing of the new ones."""
        self._readings.clear()

    def report(self, settings: Settings, why_off: str, band: float) -> SloReport:
        recent = [r for r in self._readings if r.at > time.monotonic() - _MEMORY_S]
        allowed = [reading for reading in recent if reading.may_speculate]
        acceptance, ms = _acceptance(allowed), sum(reading.ms for reading in allowed)
        speedup = sum(reading.plain_ms for reading in allowed) / ms if ms else None
        if why_off:
            zone, reason = "standby", why_off
        elif len(recent) >= _FEWEST_STEPS and not allowed:
            zone, reason = "standby", "no request asks for speculation"
        elif len(allowed) < _FEWEST_STEPS or speedup is None:
            zone, reason = "unknown", f"{len(allowed)} recent steps, of the {_FEWEST_STEPS} needed"
        elif speedup < _PAYS and self._yields_to_load(allowed, band):
            zone, reason = "standby", "the batch is too full for speculation to pay"
        elif acceptance is None or fmean(reading.drafted for reading in allowed) < 0.1:
            zone, reason = "red", "no drafter pays, so the target mostly runs alone"
        else:
            zone, reason = _zone(acceptance, speedup, settings)
        contexts = groupby(
            sorted(allowed, key=lambda r: (len(r.context), r.context)), lambda r: r.context
        )
        return {
            "zone": zone,
            "reason": reason,
            "acceptance": acceptance,
            "speedup": speedup,
            "steps": len(allowed),
            "acceptance_by_context": {name: _acceptance(group) for name, group in contexts},
            "drift": self.drift(settings),
            "thresholds": {
                k: v for k, v in vars(settings).items() if k.startswith(("green", "red", "drift"))
            },
            "history": [
                {
                    "time": at,
                    "tokens_per_second": 1000 * tokens / ms,
                    "acceptance": good / (good + bad) if good + bad else None,
                }
                for at, tokens, ms, good, bad in self._history
                if ms
            ],
        }

    def drift(self, settings: Settings) -> list[Drift]:
        """Pairs whose long average has fallen from the profile's or, lacking one, from their own
        first. Lookups are left out: theirs belongs to the text."""
        found = []
        for key, pair in self._planner.profile.pairs.items():
            now = pair.acceptance
            if self._planner.profile.is_model(key[0]) and now.weight >= _SETTLED:
                self._references.setdefault(key, now.value)
            fall = self._references.get(key, 0) - now.value
            if fall > settings.drift and now.weight >= _FEWEST_OUTCOMES:
                found.append(
                    Drift(
                        drafter=key[0],
                        verifier=key[1],
                        temperature=key[2],
                        reference=self._references[key],
                        acceptance=now.value,
                    )
                )
        return found

    def _yields_to_load(self, readings: list[Reading], band: float) -> bool:
        if fmean(reading.requests for reading in readings) < _BUSY:
            return False
        ranked = self._planner.rank(band, Load())
        alone = next(plan for plan in ranked if len(plan.chain) == 1)
        return alone.ms_per_token > _PAYS * ranked[0].ms_per_token


def _acceptance(readings: Iterable[Reading]) -> float | None:
    counts = [(reading.accepted, reading.accepted + reading.rejections) for reading in readings]
    total = sum(tried for _, tried in counts)
    return sum(accepted for accepted, _ in counts) / total if total else None


def _zone(acceptance: float, speedup: float, settings: Settings) -> tuple[str, str]:
    reason = f"acceptance is {acceptance:.2f}, and the speed-up {speedup:.2f}×"
    if acceptance < settings.red_acceptance or speedup <= settings.red_speedup:
        return "red", reason
    green = acceptance > settings.green_acceptance and speedup > settings.green_speedup
    return "green" if green else "yellow", reason
