"""Length policies: how many tokens the target is asked to verify in one step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specrouter.routing.agreement import Agreement
from specrouter.routing.cost import tokens_per_step
from specrouter.routing.latency import Numbers

# fixed: the length that is best on average. dsde: `dsde_length`. confidence: `ConfidencePace`.
POLICIES = ("confidence", "fixed", "dsde")

_DSDE_LEAST, _DSDE_MOST = 2, 8
_DSDE_DECAY = 0.85


@dataclass(frozen=True)
class ConfidencePace:
    """Drafts and verifies a token only while the time it is expected to save exceeds its cost."""

    pair: Agreement
    acceptance: float  # Of a token not drafted yet.
    token_ms: float  # What one token is worth: the time that it takes otherwise.
    draft_ms: float
    verify_ms: Numbers

    def worth_extending(self, confidences: list[float]) -> bool:
        count = len(confidences)
        if count + 1 >= len(self.verify_ms):
            return False
        survival = math.prod(map(self.pair.chance, confidences)) * self.acceptance
        cost = self.draft_ms + self.verify_ms[count + 1] - self.verify_ms[count]
        return bool(survival * self.token_ms > cost)

    def worth_verifying(self, confidences: list[float]) -> int:
        tokens = tokens_per_step(np.array([self.pair.chance(c) for c in confidences]))
        return int((tokens * self.token_ms - self.verify_ms[: len(tokens)]).argmax())


def dsde_length(kl: Sequence[float]) -> int:
    """DSDE's rule (arXiv 2509.01083): long while each step's mean KL is small and steady."""
    if not kl:
        return _DSDE_LEAST
    scale = math.expm1(min(2 * kl[-1], 50))
    overall = _variance(kl[-30:])
    penalty = scale * (_variance(kl[-10:]) / overall if overall > 0 else 1)
    return round(max(0, 1 - penalty) * (_DSDE_MOST - _DSDE_LEAST) + _DSDE_LEAST)


def batch_cap(lengths: Sequence[int]) -> int:
    """Drafts advance together, so the others wait while the longest one runs on alone."""
    return math.ceil(sum(lengths) / len(lengths))


def _variance(values: Sequence[float]) -> float:
    weights = _DSDE_DECAY ** np.arange(len(values))[::-1]
    deviations = np.array(values) - np.average(values, weights=weights)
    return float(np.average(deviations**2, weights=weights))
