"""What one request's own steps say, on top of the profile."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from specrouter.names import Chain
from specrouter.routing.agreement import Agreement

MODELS = "models"  # The kind of every model. Any other drafter is a kind of its own.

_FADE = 0.97  # Per step, speculative or not, so that a drafter that was dropped gets another try.
_KNOWN = 50  # With fewer observations, rejections say more about the model than about the request.
_PRIOR_REJECTIONS = 3.0  # Rejections' worth of belief that this request is like any other.


@dataclass
class History:
    """Compares the rejections met with those that the profile expected.

    Text that is hard for one model is hard for all, so models share one count, and a change of
    drafter does not wipe the slate. Each lookup has its own.
    """

    chain: Chain = ()  # The chain of models that the request is on.
    kl: deque[float] = field(default_factory=lambda: deque(maxlen=30))  # Each step's mean.
    # For each drafter, the most of its own tokens that it has needed for one of the request's.
    token_ratios: dict[str, float] = field(default_factory=dict)
    _rejections: dict[str, tuple[float, float]] = field(default_factory=dict)  # Met, expected.

    def adjusted(self, kind: str, acceptance: float) -> float:
        met, expected = self._rejections.get(kind, (0, 0))
        ratio = (met + _PRIOR_REJECTIONS) / (expected + _PRIOR_REJECTIONS)
        if kind == MODELS and ratio < 1:
            # As odds, or a strong model's lucky run would make a weak one look strong.
            return acceptance / (acceptance + (1 - acceptance) * ratio)
        return max(0.0, 1 - (1 - acceptance) * ratio)

    def observe(self, kind: str, pair: Agreement, outcomes: Sequence[tuple[float, bool]]) -> None:
        if kind == MODELS and pair.acceptance.weight < _KNOWN:
            return
        met, expected = self._rejections.get(kind, (0, 0))
        for confidence, accepted in outcomes:
            met += not accepted
            expected += 1 - (pair.acceptance.value if kind == MODELS else pair.chance(confidence))
        self._rejections[kind] = met, expected

    def fade(self) -> None:
        for kind, (met, expected) in self._rejections.items():
            self._rejections[kind] = met * _FADE, expected * _FADE
