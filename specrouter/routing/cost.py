"""The expected time and yield of a step. Arrays are indexed by length, from 0 to MAX_LENGTH."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from specrouter.names import Chain
from specrouter.routing.latency import Numbers
from specrouter.routing.profile import Profile

MAX_LENGTH = 32  # Even a copy that is right 97 times in 100 rarely gets further.
LENGTHS = np.arange(MAX_LENGTH + 1, dtype=float)
# A drafter that catches up on a long text looks back only this far from each row. When it drafts,
# it still sees all of that text.
CATCH_UP_REACH = 512
_USUAL_LAG = 2  # After a step whose every token was accepted.
_INNER_LENGTHS = (1, 2, 3, 4, 6, 8)  # Those tried below the top. The cost is flat between them.


class Load(NamedTuple):
    """The batch that a step joins."""

    requests: int = 1
    context: float = 256  # Their mean length.
    other_rows: int = 0  # Prompt rows in the same target pass.
    # The drafters that read excerpts, each with the mean length of its texts.
    excerpts: tuple[tuple[str, float], ...] = ()

    def context_of(self, model: str) -> float:
        return dict(self.excerpts).get(model, self.context)

    def rounded(self) -> "Load":
        """Without prompt rows, and the same for nearby contexts."""
        excerpts = tuple((model, _rounded(length)) for model, length in self.excerpts)
        return Load(self.requests, _rounded(self.context), 0, excerpts)


def _rounded(context: float) -> int:
    return 128 * round(context / 128)


def tokens_per_step(chances: Numbers) -> Numbers:
    """[..., k]: the expected yield of verifying k tokens, each accepted with its chance."""
    reached = np.empty((*chances.shape[:-1], chances.shape[-1] + 1))
    reached[..., 0], reached[..., 1:] = 1, chances
    return reached.cumprod(axis=-1).cumsum(axis=-1)


def catch_up_ms(profile: Profile, model: str, lag: int, context: float) -> float:
    """What computing `lag` rows, at the end of `context` tokens, adds to a model's next pass."""
    if lag <= _USUAL_LAG:
        return 0.0
    attended = min(CATCH_UP_REACH, max(lag / 2, context - lag / 2))  # By the average row.
    latency = profile.latencies[model]
    return profile.slowdown * (float(latency.predict(lag, 0, lag * attended)) - latency.by_rows[0])


@lru_cache(maxsize=2048)
def expected_rounds(acceptance: float, offers: float, length: int) -> Numbers:
    """[n][k]: how many of an intermediate's passes verify k tokens while it makes n of its own."""
    rounds = np.zeros((MAX_LENGTH + 1, MAX_LENGTH + 1))
    for n in range(1, MAX_LENGTH + 1):
        for k, share in ((min(length, n - 1), offers), (0, 1 - offers)):
            accepts = acceptance ** LENGTHS[: k + 1]  # The chance of exactly 0, 1, ..., k.
            accepts[:k] *= 1 - acceptance
            rounds[n] += share * accepts[::-1] @ rounds[n - k - 1 : n]
            rounds[n, k] += share
    return rounds


@dataclass(frozen=True)
class Drafting:
    """Ways for some levels to propose k tokens, as one request's share of the batch's time."""

    inner_lengths: list[tuple[int, ...]]
    ms: Numbers  # [..., way, k]


class Costs:
    """A profile's numbers at one temperature and load, as they stood when first asked for."""

    def __init__(
        self, profile: Profile, band: float, load: Load, drafting: int | tuple[int, ...] = 0
    ) -> None:
        """`drafting` is how many of the requests draft, or all by default. They are costed as if
        they were alike. Given several numbers, every result has a first axis for them."""
        self._profile = profile
        self._band = band
        self._load = load
        self._drafting = np.array(drafting or load.requests, dtype=float)[..., None]
        self._pass_ms: dict[str, Numbers] = {}
        self._ways: dict[tuple[Chain, tuple[int, ...] | None], Drafting] = {}
        self._draft_ms: dict[tuple[Chain, ...], Numbers] = {}

    def pass_ms(self, model: str) -> Numbers:
        """[k]: one request's share of a pass that verifies k tokens for each that drafts."""
        if model not in self._pass_ms:
            is_target, context = model == self._profile.target, self._load.context_of(model)
            requests = self._load.requests if is_target else self._drafting
            other_rows = self._load.other_rows if is_target else 0
            rows = requests + self._drafting * LENGTHS
            ms = self._profile.pass_ms(model, rows + other_rows, requests * context, rows * context)
            undrafted = ms[..., :1]
            self._pass_ms[model] = undrafted / requests + (ms - undrafted) / self._drafting
        return self._pass_ms[model]

    def draft_ms(self, chains: tuple[Chain, ...]) -> Numbers:
        """[chain][k]: the least time in which each chain proposes k tokens to its last level."""
        if chains not in self._draft_ms:
            least = [self.drafting(chain[:-1]).ms.min(axis=-2) for chain in chains]
            self._draft_ms[chains] = np.stack(least, axis=-2)
        return self._draft_ms[chains]

    def drafting(self, levels: Chain, inner: tuple[int, ...] | None = None) -> Drafting:
        """With these inner lengths, or else with each set that is the best for some k."""
        if (levels, inner) not in self._ways:
            self._ways[levels, inner] = self._work_out(levels, inner)
        return self._ways[levels, inner]

    def ms_per_token(self, chain: Chain, inner: tuple[int, ...] | None = None) -> Numbers:
        """[way][k] for a chain of two levels or more, on the profile's average request."""
        verify = self.pass_ms(chain[-1])
        pair = self._profile.agreement(chain[-2], chain[-1], self._band)
        tokens = tokens_per_step(np.full(MAX_LENGTH, pair.acceptance.value))
        offers = pair.offers.value
        ms = self.drafting(chain[:-1], inner).ms + offers * verify + (1 - offers) * verify[0]
        return np.asarray(ms / (offers * tokens + 1 - offers))

    def _work_out(self, levels: Chain, inner: tuple[int, ...] | None) -> Drafting:
        if not any(map(self._profile.is_model, levels)):
            return Drafting([()], np.zeros_like(self._drafting * LENGTHS)[..., None, :])
        pass_ms = self.pass_ms(levels[-1])[..., None, :]
        if len(levels) == 1:
            once_ms = self._profile.beginning_ms(levels[0]) * (LENGTHS > 0)
            return Drafting([()], pass_ms[..., :1] * LENGTHS + once_ms)
        below = self.drafting(levels[:-1], inner and inner[:-1])
        pair = self._profile.agreement(levels[-2], levels[-1], self._band)
        # Rounded, so that the table of rounds is nearly always in its cache.
        odds = round(pair.acceptance.value * 50) / 50, round(pair.offers.value * 20) / 20
        round_ms = below.ms + pass_ms
        choices = inner[-1:] if inner else _INNER_LENGTHS
        ms = np.concatenate([round_ms @ expected_rounds(*odds, n).T for n in choices], axis=-2)
        ways = [(*lower, length) for length in choices for lower in below.inner_lengths]
        best = np.unique(ms.argmin(axis=-2))
        return Drafting([ways[way] for way in best], ms[..., best, :])
