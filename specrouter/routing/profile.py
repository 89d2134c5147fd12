"""All that is measured about a pool: each model's latency and each pair's agreement."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from specrouter.routing.agreement import GUESS_WEIGHT, TEMPERATURES, Agreement, Average
from specrouter.routing.history import MODELS
from specrouter.routing.latency import Latency, Numbers, PassSize

# Hopeful enough that a model nobody has measured gets tried.
_MODEL_GUESS, _LOOKUP_GUESS = 0.7, 0.3
# SmolLM2's 135M and 360M lose 0.01 and 0.03 beside the 1.7B. A probe of 32 tokens errs by 0.08, so
# this guess is worth several.
_EXCERPT_GUESS, _EXCERPT_WEIGHT = 0.03, 256
_WELL_KNOWN = 200  # Observations.
_CARRIED = 0.7  # Below 1, so that live steps can still change the order of two models.
_LOAD_RATE = 0.05  # Follows a busy neighbour within a few steps, each of several passes.


@dataclass
class Profile:
    latencies: dict[str, Latency]  # Cheapest first, the target last.
    pairs: dict[tuple[str, str, float], Agreement] = field(default_factory=dict)
    # How slow the whole machine is just now. It keeps idle models comparable with running ones.
    slowdown: float = 1.0
    observed_ms: float = 0.0  # The time of all passes so far: routing's only clock.
    excerpt_losses: dict[str, Average] = field(default_factory=dict)

    @property
    def target(self) -> str:
        return next(reversed(self.latencies))

    def is_model(self, drafter: str) -> bool:
        """Otherwise it has no weights, and takes no time."""
        return drafter in self.latencies

    def kind(self, drafter: str) -> str:
        """Under which a request's own rejections are counted."""
        return MODELS if self.is_model(drafter) else drafter

    def pass_ms(
        self,
        model: str,
        rows: Numbers | int,
        context: Numbers | float = 0,
        scores: Numbers | float = 0,
        drafts: int = 0,
    ) -> Numbers:
        return self.slowdown * self.latencies[model].predict(rows, context, scores, drafts)

    def beginning_ms(self, drafter: str) -> float:
        """What each of its drafts takes once, however long."""
        return self.slowdown * self.latencies[drafter].per_draft if self.is_model(drafter) else 0

    def observe_pass(self, model: str, shape: PassSize, ms: float) -> None:
        error = self.latencies[model].observe(shape, max(ms, 1e-6) / self.slowdown)
        self.slowdown *= math.exp(_LOAD_RATE * error)
        self.observed_ms += ms

    def agreement(self, drafter: str, verifier: str, band: float) -> Agreement:
        """What is known of a pair or, until it is observed, a guess from the nearest known."""
        if known := self.pairs.get((drafter, verifier, band)):
            return known
        bands = sorted(TEMPERATURES, key=lambda other: abs(other - band))
        keys = ((drafter, v, b) for v in (verifier, self.target) for b in bands)
        if near := next((self.pairs[key] for key in keys if key in self.pairs), None):
            return Agreement(
                Average(near.acceptance.value, GUESS_WEIGHT),
                Average(near.offers.value, GUESS_WEIGHT),
                [Average(average.value, GUESS_WEIGHT) for average in near.by_confidence],
            )
        return Agreement(
            Average(_MODEL_GUESS if self.is_model(drafter) else _LOOKUP_GUESS, GUESS_WEIGHT)
        )

    def standard_error(self, drafter: str, acceptance: float) -> float:
        """Of the target's acceptance of a drafter, from what was seen at all temperatures."""
        known = (self.pairs.get((drafter, self.target, band)) for band in TEMPERATURES)
        weight = max(GUESS_WEIGHT, sum(pair.acceptance.weight for pair in known if pair))
        return math.sqrt(acceptance * (1 - acceptance) / weight)

    def excerpt_loss(self, drafter: str) -> Average:
        """The acceptance that it loses by reading only the shortest excerpt of a long text."""
        return self.excerpt_losses.setdefault(drafter, Average(_EXCERPT_GUESS, _EXCERPT_WEIGHT))

    def observe(
        self,
        drafter: str,
        verifier: str,
        band: float,
        offered: bool,
        outcomes: Iterable[tuple[float, bool]],
        divergences: Iterable[tuple[float, float]] = (),
    ) -> None:
        """Adds a live step's verdict to the pair's record."""
        pair = self.observed(drafter, verifier, band)
        before = pair.acceptance.value
        pair.observe(offered, outcomes, divergences)
        if verifier == self.target and self.is_model(drafter):
            self._carry_over(drafter, band, before)

    def _carry_over(self, drafter: str, band: float, before: float) -> None:
        """The target's acceptance of a model has just moved from `before`. If that was well known,
        it is mostly the traffic that has changed, so the idle models move too. Otherwise whichever
        model happened to run on easy text would keep its place for good."""
        moved = self.pairs[drafter, self.target, band].acceptance
        # A sudden change resets the weight. It may be this drafter's alone, so it stays with it.
        if moved.weight < _WELL_KNOWN:
            return
        change = _CARRIED * (moved.value - before)
        for model in self.latencies.keys() - {drafter}:
            if pair := self.pairs.get((model, self.target, band)):
                pair.acceptance.value = min(1, max(0, pair.acceptance.value + change))

    def observed(self, drafter: str, verifier: str, band: float) -> Agreement:
        """The pair's record, for adding observations to."""
        key = (drafter, verifier, band)
        return self.pairs.setdefault(key, self.agreement(*key))
