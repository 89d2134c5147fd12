"""How well one level predicts another, as moving averages."""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

TEMPERATURES = (0.0, 0.3, 0.8, 1.5)  # Agreement is kept for each of these.
CONFIDENCES = (0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.83, 0.9, 0.97)  # The edges between bins.

WINDOW = 400  # Observations that an average remembers.
GUESS_WEIGHT = 6  # Observations that a guess is worth.


def band(temperature: float) -> float:
    """The nearest of TEMPERATURES."""
    return min(TEMPERATURES, key=lambda known: abs(known - temperature))


@dataclass
class Average:
    """A plain mean until it holds `window` observations, and an exponential one from then on."""

    value: float = 0.0
    weight: float = 0.0

    def add(self, observation: float, window: int = WINDOW) -> None:
        self.weight = min(self.weight + 1, window)
        self.value += (observation - self.value) / self.weight


def _trusting() -> list[Average]:
    return [Average((a + b) / 2, GUESS_WEIGHT) for a, b in pairwise((0, *CONFIDENCES, 1))]


@dataclass
class Agreement:
    # α: the chance that a token is accepted once those before it were.
    acceptance: Average
    # The share of steps in which the drafter has something to propose. Below 1 only for lookups.
    offers: Average = field(default_factory=lambda: Average(1, 1))
    by_confidence: list[Average] = field(default_factory=_trusting)
    total_variation: Average = field(default_factory=Average)
    kl: Average = field(default_factory=Average)

    def chance(self, confidence: float) -> float:
        """The acceptance of tokens proposed with this confidence."""
        return self.by_confidence[bisect(CONFIDENCES, confidence)].value

    def observe(
        self,
        offered: bool,
        outcomes: Iterable[tuple[float, bool]],
        divergences: Iterable[tuple[float, float]] = (),
        window: int = WINDOW,
    ) -> None:
        self.offers.add(offered, window)
        for confidence, accepted in outcomes:
            self.acceptance.add(accepted, window)
            self.by_confidence[bisect(CONFIDENCES, confidence)].add(accepted, window)
        for total_variation, kl in divergences:
            self.total_variation.add(total_variation, window)
            self.kl.add(kl, window)
