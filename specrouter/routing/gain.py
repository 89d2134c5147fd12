"""The gain of a plan, which is the one measure by which a step's plans are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from specrouter.names import Chain
from specrouter.routing.cost import LENGTHS, MAX_LENGTH, Load, catch_up_ms, tokens_per_step
from specrouter.routing.history import MODELS, History
from specrouter.routing.latency import Numbers
from specrouter.routing.profile import Profile

_SWITCH_MARGIN = 0.03  # What another chain of models must save before a request moves to it,
_DRAFTER_MARGIN = 0.08  # and with another drafter for the target, whose acceptance is less certain.
_EASIER = 1.5  # A model's acceptance of what a lookup gets right, as a multiple of its usual one.
# A model's confidence shapes its draft and adds branches. So a step of the same cost has this many
# times the accepted tokens of a fixed length.
CONFIDENCE_LEAD = 1.12
_HORIZON = 64  # A request is expected to make this many tokens more than it has made so far.


@dataclass
class Situation:
    """One request, about to take a step."""

    band: float = 0.0
    history: History = field(default_factory=History)
    produced: int = 0
    remaining: int = 1024
    # For each drafter model that the request can use, the rows it must compute to catch up.
    lags: Mapping[str, int] = field(default_factory=dict)
    # For each lookup, the confidences of what it would propose now.
    offers: Mapping[str, list[float]] = field(default_factory=dict)
    chain: Chain | None = None  # Pinned, with or without its lengths.
    lengths: tuple[int, ...] | None = None

    @property
    def horizon(self) -> int:
        """The tokens over which a catch-up is spread."""
        return min(self.remaining, self.produced + _HORIZON)


class Terms(NamedTuple):
    """What a chain of models is like for one request. Any other chain has these defaults."""

    acceptance: float = 0.0  # The target's, of the model that proposes to it.
    catch_up_ms: float = 0.0  # What each token to come bears of the drafters' catch-up.
    margin: float = 0.0  # The share of the tokens' worth that is forfeited by a change of chain.


def terms_of(
    profile: Profile, situation: Situation, chains: Sequence[Chain], load: Load
) -> list[Terms]:
    history, acceptances, behind_ms = situation.history, {}, {}
    for model, lag in situation.lags.items():
        usual = profile.agreement(model, profile.target, situation.band).acceptance.value
        # The benefit of the doubt: a model that has seldom run is tried, and kept if it does well.
        doubt = profile.standard_error(model, usual)
        acceptances[model] = min(1, history.adjusted(MODELS, usual) + doubt)
        whole_ms = catch_up_ms(profile, model, lag, load.context_of(model))
        behind_ms[model] = whole_ms / situation.horizon
    return [
        Terms(
            acceptances[chain[-2]],
            sum([behind_ms.get(level, 0.0) for level in chain]),
            _margin(history.chain, chain),
        )
        if len(chain) > 1 and chain[-2] in acceptances
        else Terms()
        for chain in chains
    ]


def _margin(last: Chain, chain: Chain) -> float:
    if not last or chain == last:
        return 0.0
    return _SWITCH_MARGIN if chain[-2] == last[-2] else _DRAFTER_MARGIN


class Candidates:
    """Plans to compare: each of some chains, at each length k. Arrays end in [chain][k]."""

    def __init__(self, terms: Sequence[Terms] | Sequence[Sequence[Terms]], lead: float = 1) -> None:
        """`terms` are by chain, or by request and then by chain. Models' drafts yield `lead` times
        what their acceptance alone would give."""
        table = np.array(terms)
        acceptance, self._catch_up_ms, self._margin = (table[..., i, None] for i in range(3))
        self._lead = np.where(acceptance > 0, lead, 1)
        self._usual_chances = acceptance.repeat(MAX_LENGTH, axis=-1)  # Of each token of a draft.
        self._chances = self._usual_chances.copy()

    def expect(self, copying: Sequence[bool], chances: Sequence[float], in_text: bool) -> None:
        """A lookup's next tokens have these chances. The `copying` chains propose them.

        If it copies from the request's own text, which the models read, what it predicts is easy
        for them too. On the rest, a model's acceptance is about the square of its usual one.
        """
        first, usual = (each[:, : len(chances)] for each in (self._chances, self._usual_chances))
        easy, hard = np.minimum(1, _EASIER * usual) * in_text, usual**2
        easy[np.array(copying)] = 1
        np.maximum(first, hard + (easy - hard) * chances, out=first)

    def gain(self, token_ms: float, step_ms: Numbers) -> Numbers:
        """The milliseconds that each plan saves, where a token otherwise takes `token_ms`: the time
        of the tokens that its step is expected to yield, less the time of that step."""
        worth_ms = token_ms * (1 - self._margin) - self._catch_up_ms
        return np.asarray(self._tokens(self._chances) * worth_ms - step_ms)

    def least_ms_per_token(self, step_ms: Numbers) -> float:
        """What a token takes in the long run, under the plan that is best for that."""
        return float((step_ms / self._tokens(self._usual_chances) + self._catch_up_ms).min())

    def _tokens(self, chances: Numbers) -> Numbers:
        return np.asarray(1 + np.minimum(LENGTHS, self._lead * (tokens_per_step(chances) - 1)))
