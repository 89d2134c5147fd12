"""Whether speculation pays just now, and whether a pair's acceptance has drifted."""

import time
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto
from itertools import groupby
from statistics import fmean
from typing import TypedDict

from specrouter.monitoring.crowding import PAYS
from specrouter.monitoring.settings import Settings
from specrouter.monitoring.steps import Reading
from specrouter.routing.profile import Profile

ZONES = ("unknown", "standby", "green", "yellow", "red")  # The worst last.

# The window must span several answers, or one hard answer would trip the guard.
_STEPS, _FEWEST_STEPS, _MEMORY_S = 1000, 100, 900
_SETTLED, _FEWEST_OUTCOMES = 300, 100  # Outcomes behind a reference, and behind a drift from it.
_POINT_S, _POINTS = 10, 180  # The live page's half hour of history.


class StepKind(Enum):
    JUDGED = auto()  # It was free to speculate. Only these make a zone green, yellow or red.
    CROWDED = auto()  # Its batch left no room for speculation.
    ASKED_OFF = auto()  # Its request turned speculation off.
    OTHER = auto()  # It is in the baseline, or its request's own choices limit its drafts.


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
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._judged: deque[Reading] = deque(maxlen=_STEPS)
        self._latest: deque[tuple[Reading, StepKind]] = deque(maxlen=_FEWEST_STEPS)  # Of any kind.
        self._history: deque[list[float]] = deque(maxlen=_POINTS)
        self._references: dict[tuple[str, str, float], float] = {}
        self.drift(Settings())

    def observe(self, reading: Reading, kind: StepKind) -> None:
        self._latest.append((reading, kind))
        if kind is StepKind.JUDGED:
            self._judged.append(reading)
        moment = time.time() // _POINT_S * _POINT_S
        if not self._history or self._history[-1][0] != moment:
            self._history.append([moment, 0, 0, 0, 0])
        for i, value in enumerate(
            (reading.tokens, reading.ms, reading.accepted, reading.rejections), 1
        ):
            self._history[-1][i] += value

    def forget(self) -> None:
        """What was seen under other settings says nothing of the new ones."""
        self._judged.clear()
        self._latest.clear()

    def report(self, settings: Settings, why_off: str) -> SloReport:
        oldest = time.monotonic() - _MEMORY_S
        steps = [reading for reading in self._judged if reading.at > oldest]
        latest = [(reading, kind) for reading, kind in self._latest if reading.at > oldest]
        crowded = [reading for reading, kind in latest if kind is StepKind.CROWDED]
        zone, reason = _zone(steps, settings)
        if why_off:
            zone, reason = "standby", why_off
        elif zone != "red" and len(crowded) > _FEWEST_STEPS / 2:
            steps = crowded if zone == "unknown" else steps  # A busy server still has figures.
            zone, reason = "standby", "the batch is too full for speculation to pay"
        elif zone == "unknown" and [k for _, k in latest] == [StepKind.ASKED_OFF] * _FEWEST_STEPS:
            zone, reason = "standby", "no request asks for speculation"
        contexts = groupby(
            sorted(steps, key=lambda r: (len(r.context), r.context)), lambda r: r.context
        )
        return {
            "zone": zone,
            "reason": reason,
            "acceptance": _acceptance(steps),
            "speedup": _speedup(steps),
            "steps": len(steps),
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
        for key, pair in self._profile.pairs.items():
            now = pair.acceptance
            if self._profile.is_model(key[0]) and now.weight >= _SETTLED:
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


def _acceptance(readings: Iterable[Reading]) -> float | None:
    counts = [(reading.accepted, reading.accepted + reading.rejections) for reading in readings]
    total = sum(tried for _, tried in counts)
    return sum(accepted for accepted, _ in counts) / total if total else None


def _speedup(readings: list[Reading]) -> float | None:
    ms = sum(reading.ms for reading in readings)
    return sum(reading.plain_ms for reading in readings) / ms if ms else None


def _zone(steps: list[Reading], settings: Settings) -> tuple[str, str]:
    acceptance, speedup = _acceptance(steps), _speedup(steps)
    if len(steps) < _FEWEST_STEPS or speedup is None:
        return "unknown", f"{len(steps)} recent steps, of the {_FEWEST_STEPS} needed"
    if acceptance is None or (speedup < PAYS and fmean(step.drafted for step in steps) < 0.1):
        return "red", "no drafter pays, so the target mostly runs alone"
    reason = f"acceptance is {acceptance:.2f}, and the speed-up {speedup:.2f}×"
    if acceptance < settings.red_acceptance or speedup <= settings.red_speedup:
        return "red", reason
    green = acceptance > settings.green_acceptance and speedup > settings.green_speedup
    return "green" if green else "yellow", reason
