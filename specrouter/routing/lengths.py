"""Length policies: how many tokens the target is asked to verify in one step."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from specrouter.names import Path, Row
from specrouter.routing.agreement import Agreement
from specrouter.routing.latency import Numbers

# fixed: the length that is best on average. dsde: `dsde_length`. confidence: `ConfidencePolicy`.
POLICIES = ("confidence", "fixed", "dsde")

_ROW_FLOOR = 0.01  # No row is free, even where the measured curve is flat. In target passes.
_LEAST_DOUBT = 1e-7  # About the distance from 1 to the nearest float32.
_DSDE_LEAST, _DSDE_MOST = 2, 8  # Longer drafts seldom pay on a CPU.
_DSDE_DECAY = 0.85  # The weight of each older step, in its variances.


class DraftToken(Protocol):
    """What a length policy sees of a drafted token."""

    @property
    def token(self) -> int: ...

    @property
    def confidence(self) -> float: ...

    @property
    def runners_up(self) -> Sequence[tuple[int, float]]: ...


def rows_for(
    pair: Agreement, draft: Sequence[DraftToken], sequels: Mapping[Path, DraftToken]
) -> Iterator[Row]:
    """`sequels` has what was drafted after each path. No row is likelier than the one before it."""
    survival = 1.0
    for place, drafted in enumerate(draft):
        chance = pair.chance(drafted.confidence)
        yield Row(survival * chance, place)
        # A confidence can round to 1, though the drafter sampled another token than its likeliest.
        doubt = max(1 - drafted.confidence, _LEAST_DOUBT)
        for token, confidence in drafted.runners_up:
            share = min(1, confidence / doubt * pair.runner_up_calibration)
            yield (row := Row(survival * (1 - chance) * share, place, (token,)))
            while sequel := sequels.get((place, row.path)):
                reached = row.chance * pair.chance(sequel.confidence)
                yield (row := Row(reached, place, (*row.path, sequel.token)))
        survival *= chance


@dataclass(frozen=True)
class ConfidencePolicy:
    """Drafts and verifies a token only while the time it is expected to save exceeds its cost."""

    pair: Agreement
    acceptance: float  # Of a token not drafted yet.
    token_ms: float  # What one token is worth: the time that it takes otherwise.
    draft_ms: float
    verify_ms: Numbers
    branches: bool = True  # Whether spare rows go to runners-up.
    growth_ms: float = math.inf  # A pass of the drafter, if it can go on from runners-up.
    below: "ConfidencePolicy | None" = None  # For what is proposed to the drafter.

    def worth_extending(self, draft: Sequence[DraftToken]) -> bool:
        count = len(draft)
        if count + 1 >= len(self.verify_ms):
            return False
        survival = math.prod(self.pair.chance(drafted.confidence) for drafted in draft)
        cost = self.draft_ms + self.verify_ms[count + 1] - self.verify_ms[count]
        return bool(survival * self.acceptance * self.token_ms > cost)

    def worth_verifying(
        self, draft: Sequence[DraftToken], sequels: Mapping[Path, DraftToken]
    ) -> list[Row]:
        """The likeliest rows, as many as pay."""
        rows = rows_for(self.pair, draft, sequels)
        return self._best([row for row in rows if self.branches or not row.path])[1]

    def worth_growing(self, rows: Sequence[Row], length: int, grown: Container[Path]) -> list[Row]:
        """Of the rows worth verifying, the ends of paths to draft on from, in one more pass that
        also extends the draft of this length. None, unless that pass pays."""
        if self.growth_ms == math.inf or not any(row.path for row in rows):
            return []
        ends = [r for r in rows if (r[1:] not in grown if r.path else r.place == length - 1)]
        hopes = {r._replace(chance=r.chance * self.acceptance): r for r in ends}
        saved, kept = self._best([*rows, *hopes])
        if saved - self._best(rows)[0] <= self.growth_ms:
            return []
        return [hopes[row] for row in kept if row in hopes and row.path]

    def _best(self, rows: Sequence[Row]) -> tuple[float, list[Row]]:
        """The most time that some of the rows save, and those rows."""
        rows = sorted(rows, key=lambda row: -row.chance)[: len(self.verify_ms) - 1]
        saved = np.cumsum([0, *(row.chance for row in rows)]) * self.token_ms
        saved -= self.verify_ms[: len(saved)]
        saved -= _ROW_FLOOR * self.verify_ms[0] * np.arange(len(saved))
        return float(saved.max()), rows[: int(saved.argmax())]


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
