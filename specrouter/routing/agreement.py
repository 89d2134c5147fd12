"""How well one level predicts another, as moving averages."""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

TEMPERATURES = (0.0, 0.3, 0.8, 1.5)  # Agreement is kept for each of these.
CONFIDENCES = (0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.83, 0.9, 0.97)  # The edges between bins.

# Observations that an average remembers. It is long because only the running pair is observed: a
# short one would follow each hard passage, and make the idle drafters look better than they are.
WINDOW = 1500
# When the latest observations differ from the average by more than any passage explains, the
# traffic has changed, and the average starts again from them.
_RECENT, _SHIFT = 48, 0.3
GUESS_WEIGHT = 6  # Observations that a guess is worth.
# Some rejections are for tokens that the drafter never considered. The guess is worth this many.
_RUNNER_UP_GUESS, _RUNNER_UP_WEIGHT = 0.9, 30


def band(temperature: float) -> float:
    """The nearest of TEMPERATURES."""
    return min(TEMPERATURES, key=lambda known: abs(known - temperature))


@dataclass
class Average:
    """A plain mean until it holds WINDOW observations, and an exponential one from then on."""

    value: float = 0.0
    weight: float = 0.0

    def add(self, observation: float, weight: int = 1) -> None:
        self.weight = min(self.weight + weight, WINDOW)
        self.value += (observation - self.value) * weight / self.weight


def _guessed_bins() -> list[Average]:
    return [Average((a + b) / 2, GUESS_WEIGHT) for a, b in pairwise((0, *CONFIDENCES, 1))]


@dataclass
class Agreement:
    # α: the chance that a token is accepted once those before it were.
    acceptance: Average
    # The share of steps in which the drafter has something to propose. Below 1 only for lookups.
    offers: Average = field(default_factory=lambda: Average(1, 1))
    by_confidence: list[Average] = field(default_factory=_guessed_bins)
    total_variation: Average = field(default_factory=Average)
    kl: Average = field(default_factory=Average)

    def __post_init__(self) -> None:
        self._recent = self.acceptance.value
        # At rejections: how often a runner-up was right, and how often the drafter expected it.
        self._runners_up = (
            Average(_RUNNER_UP_GUESS / 2, _RUNNER_UP_WEIGHT),
            Average(1 / 2, _RUNNER_UP_WEIGHT),
        )

    @property
    def runner_up_calibration(self) -> float:
        """How often runners-up were right, for each time that the drafter expected it."""
        return self._runners_up[0].value / max(self._runners_up[1].value, 1e-3)

    def observe_runners_up(self, right: bool, expected: float) -> None:
        for average, observation in zip(self._runners_up, (right, expected), strict=True):
            average.add(observation)

    def chance(self, confidence: float) -> float:
        """The acceptance of tokens proposed with this confidence."""
        return self.by_confidence[bisect(CONFIDENCES, confidence)].value

    def observe(
        self,
        offered: bool,
        outcomes: Iterable[tuple[float, bool]],
        divergences: Iterable[tuple[float, float]] = (),
        weight: int = 1,
    ) -> None:
        self.offers.add(offered, weight)
        for confidence, accepted in outcomes:
            self.acceptance.add(accepted, weight)
            self.by_confidence[bisect(CONFIDENCES, confidence)].add(accepted, weight)
            self._recent += (accepted - self._recent) * weight / _RECENT
        if self.acceptance.weight > _RECENT and abs(self._recent - self.acceptance.value) > _SHIFT:
            self.acceptance.value = self._recent
            for average in (self.acceptance, *self.by_confidence):
                average.weight = min(average.weight, GUESS_WEIGHT)
        for total_variation, kl in divergences:
            self.total_variation.add(total_variation, weight)
            self.kl.add(kl, weight)
