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
_INNER_LENGTHS = (1, 2, 3, 4, 6, 8)  # Those tried below the top. The cost is flat between them.


class Load(NamedTuple):
    """The batch that a step joins. Those that draft are costed as if they were all alike."""

    requests: int = 1
    context: float = 256  # Their mean length.
    other_rows: int = 0  # Prompt rows in the same target pass.
    plain: int = 0  # Of the requests, those that take no drafts.


def tokens_per_step(chances: Numbers) -> Numbers:
    """[..., k]: the expected yield of verifying k tokens, each accepted with its chance."""
    survival = np.cumprod(chances, axis=-1)
    return np.concatenate([np.ones((*survival.shape[:-1], 1)), survival], axis=-1).cumsum(axis=-1)


_ACCEPTANCES = np.linspace(0, 1, 101)
_YIELDS = tokens_per_step(_ACCEPTANCES[:, None].repeat(MAX_LENGTH, axis=1))  # [acceptance][k]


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
    ms: Numbers  # [way][k]


class Costs:
    """A profile's numbers at one temperature and load, as they stood when first asked for."""

    def __init__(self, profile: Profile, band: float, load: Load) -> None:
        self._profile = profile
        self._band = band
        self._load = load
        self._drafting: dict[tuple[Chain, tuple[int, ...] | None], Drafting] = {}
        self._gains: dict[tuple[Chain, ...], dict[str, list[float]]] = {}

    def pass_ms(self, model: str) -> Numbers:
        """[k]: one request's share of a pass that verifies k tokens for each that drafts."""
        requests, context, other_rows, plain = self._load
        drafting = requests - plain
        if model != self._profile.target:
            requests, other_rows = drafting, 0
        rows = requests + drafting * LENGTHS
        whole = self._profile.pass_ms(model, rows + other_rows, requests * context, rows * context)
        return np.asarray(whole[0] / requests + (whole - whole[0]) / drafting)

    def drafting(self, levels: Chain, inner: tuple[int, ...] | None = None) -> Drafting:
        """With these inner lengths, or else with each set that is the best for some k."""
        if (levels, inner) not in self._drafting:
            self._drafting[levels, inner] = self._work_out(levels, inner)
        return self._drafting[levels, inner]

    def gains(self, chains: tuple[Chain, ...]) -> dict[str, list[float]]:
        """For each model that may propose to the target, [acceptance in percent]: the most that a
        step saves. It is empty if not even free drafts that are always right would save any."""
        if chains not in self._gains:
            verify, best = self.pass_ms(self._profile.target), dict[str, Numbers]()
            saved = (_YIELDS * verify[0] - verify)[:, 1:]  # [acceptance][k − 1]
            for chain in chains if saved.max() > 0 else ():
                own = (saved - self.drafting(chain[:-1]).ms.min(axis=0)[1:]).max(axis=1)
                best[chain[-2]] = np.maximum(own, best.get(chain[-2], own))
            self._gains[chains] = {model: own.tolist() for model, own in best.items()}
        return self._gains[chains]

    def ms_per_token(self, chain: Chain, inner: tuple[int, ...] | None = None) -> Numbers:
        """[way][k] for a chain of two levels or more."""
        verify = self.pass_ms(chain[-1])
        pair = self._profile.agreement(chain[-2], chain[-1], self._band)
        tokens = tokens_per_step(np.full(MAX_LENGTH, pair.acceptance.value))
        offers = pair.offers.value
        ms = self.drafting(chain[:-1], inner).ms + offers * verify + (1 - offers) * verify[0]
        return np.asarray(ms / (offers * tokens + 1 - offers))

    def _work_out(self, levels: Chain, inner: tuple[int, ...] | None) -> Drafting:
        if len(levels) == 1:
            each = self.pass_ms(levels[0])[0] if self._profile.is_model(levels[0]) else 0
            return Drafting([()], each * LENGTHS[None])
        below = self.drafting(levels[:-1], inner and inner[:-1])
        pair = self._profile.agreement(levels[-2], levels[-1], self._band)
        # Rounded, so that the table of rounds is nearly always in its cache.
        odds = round(pair.acceptance.value * 50) / 50, round(pair.offers.value * 20) / 20
        round_ms = below.ms + self.pass_ms(levels[-1])
        choices = inner[-1:] if inner else _INNER_LENGTHS
        ms = np.concatenate(
            [np.einsum("wk,nk->wn", round_ms, expected_rounds(*odds, n)) for n in choices]
        )
        ways = [(*lower, length) for length in choices for lower in below.inner_lengths]
        best = np.unique(ms.argmin(axis=0))
        return Drafting([ways[way] for way in best], ms[best])
