"""Length policies: how many tokens the target is asked to verify in one step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from specrouter.routing.agreement import Agreement
from specrouter.routing.latency import Numbers

# fixed: the length that is best on average. dsde: `dsde_length`. confidence: `ConfidencePace`.
POLICIES = ("confidence", "fixed", "dsde")

_ROW_FLOOR = 0.01  # No row is free, even where the measured curve is flat. In target passes.
_DSDE_LEAST, _DSDE_MOST = 2, 8  # Longer drafts seldom pay on a CPU.
_DSDE_DECAY = 0.85  # The weight of each older step, in its variances.


class Guess(Protocol):
    """What a length policy sees of a drafted token."""

    @property
    def confidence(self) -> float: ...

    @property
    def runners_up(self) -> Sequence[tuple[int, float]]: ...


class Row(NamedTuple):
    """One that the target could verify."""

    chance: float  # That it is reached and accepted.
    place: int  # In the draft.
    token: int | None  # A runner-up, or None for the draft's own.


def rows_for(pair: Agreement, draft: Sequence[Guess]) -> Iterator[Row]:
    survival = 1.0
    for place, guess in enumerate(draft):
        chance = pair.chance(guess.confidence)
        yield Row(survival * chance, place, None)
        for token, confidence in guess.runners_up:
            share = min(1, confidence / (1 - guess.confidence) * pair.runner_up_trust)
            yield Row(survival * (1 - chance) * share, place, token)
        survival *= chance


@dataclass(frozen=True)
class ConfidencePace:
    """Drafts and verifies a token only while the time it is expected to save exceeds its cost."""

    pair: Agreement
    acceptance: float  # Of a token not drafted yet.
    token_ms: float  # What one token is worth: the time that it takes otherwise.
    draft_ms: float
    verify_ms: Numbers
    branches: bool = True  # Whether spare rows go to runners-up.
    usual: int = 1  # The length that is best on average.

    def worth_extending(self, draft: Sequence[Guess]) -> bool:
        count = len(draft)
        if count + 1 >= len(self.verify_ms):
            return False
        survival = math.prod(self.pair.chance(guess.confidence) for guess in draft)
        cost = self.draft_ms + self.verify_ms[count + 1] - self.verify_ms[count]
        return bool(survival * self.acceptance * self.token_ms > cost)

    def worth_verifying(self, draft: Sequence[Guess]) -> tuple[int, list[tuple[int, int]]]:
        """Gives rows to the likeliest tokens. None is likelier than the token before it, so every
        choice brings its own context along."""
        rows = [row for row in rows_for(self.pair, draft) if self.branches or row.token is None]
        rows = sorted(rows, key=lambda row: -row.chance)[: len(self.verify_ms) - 1]
        saved = np.cumsum([0, *(row.chance for row in rows)]) * self.token_ms
        cost = self.verify_ms[: len(saved)] + _ROW_FLOOR * self.verify_ms[0] * np.arange(len(saved))
        rows = rows[: int((saved - cost).argmax())]
        branches = [(place, token) for _, place, token in rows if token is not None]
        return len(rows) - len(branches), branches


def dsde_length(kl: Sequence[float]) -> int:
    """DSDE's rule (arXiv 2509.01083): long while each step's mean KL is small and steady."""
    if not kl:
        return _DSDE_LEAST
    scale = math.expm1(min(2 * kl[-1], 50))
    overall = _variance(kl[-30:])
    penalty = scale * (_variance(kl[-10:]) / overall if overall > 1e-12 else 1)
    return round(max(0, 1 - penalty) * (_DSDE_MOST - _DSDE_LEAST) + _DSDE_LEAST)


def batch_cap(lengths: Sequence[int]) -> int:
    """Drafts advance together, so the others wait while the longest one runs on alone."""
    return math.ceil(sum(lengths) / len(lengths))


def _variance(values: Sequence[float]) -> float:
    weights = _DSDE_DECAY ** np.arange(len(values))[::-1]
    deviations = np.array(values) - np.average(values, weights=weights)
    return float(np.average(deviations**2, weights=weights))
