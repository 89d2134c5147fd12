"""Acceptance rules: how a level chooses its token, given what the level below proposed."""

from typing import NamedTuple, Protocol

from specrouter.models.arrays import beside, namespace, softmax
from specrouter.models.executor import Array
from specrouter.speculation.noise import gumbel, key_of, uniform
from specrouter.speculation.sampling import Sampling

_RUNNER_UP = 0.04  # The least confidence that is worth a row of the target.


class Proposal(NamedTuple):
    """A tentative token, as the highest level that has seen it left it."""

    token: int
    confidence: float  # In [0, 1]. The planner learns what acceptance each value stands for.
    logits: Array | None = None  # None for a lookup, which is certain of its token.
    scores: Array | None = None
    runners_up: tuple[tuple[int, float], ...] = ()  # Other likely tokens, with their confidences.


class Rule(Protocol):
    def choose(self, scores: Array, position: int, proposal: Proposal | None) -> int:
        """This level's token. The proposal is accepted if it is the same."""

    def beliefs(self, scores: Array, position: int) -> Array:
        """A drafter's confidence, for each token, that the next level will choose it."""

    def forget(self, committed: int) -> None:
        """Drops what is kept for positions below `committed`."""


class SharedNoise:
    """The token is argmax(scores + noise), and the noise belongs to the position.

    A level's choice never depends on the proposal, so the output is the target's own.
    """

    def __init__(self, sampling: Sampling, seed: int, choice: int = 0) -> None:
        self._sampling = sampling
        self._stream = (seed, choice)
        self._noise: dict[int, Array] = {}

    def choose(self, scores: Array, position: int, proposal: Proposal | None) -> int:
        return int(self._noisy(scores, position).argmax())

    def beliefs(self, scores: Array, position: int) -> Array:
        # On the scale of logits, the winner's lead says how large an error it would survive.
        if not self._sampling.greedy:
            scores = self._noisy(scores, position) * self._sampling.temperature
        return softmax(scores)

    def forget(self, committed: int) -> None:
        self._noise = {at: noise for at, noise in self._noise.items() if at >= committed}

    def _noisy(self, scores: Array, position: int) -> Array:
        if self._sampling.greedy:
            return scores
        noise = self._noise.get(position)
        # Logarithms round differently between devices, so each level uses its own device's.
        if noise is None or type(noise) is not type(scores) or noise.device != scores.device:
            noise = self._noise[position] = gumbel(key_of(*self._stream, position), scores)
        return scores + noise


class Classical:
    """Accepts with probability min(1, p/q), and otherwise samples from max(0, p − q).

    The token is then distributed as p, so p is the q of the next level. Every draw takes fresh
    noise: the proposal's own would bias the residual.
    """

    def __init__(self, seed: int, choice: int = 0) -> None:
        self._stream = ("classical", seed, choice)
        self._draws = 0

    def choose(self, scores: Array, position: int, proposal: Proposal | None) -> int:
        xp, p = namespace(scores), softmax(scores)
        if proposal is not None:
            if proposal.scores is None:
                q = xp.zeros_like(p)
                q[proposal.token] = 1
            else:
                q = beside(softmax(proposal.scores), p)
            if uniform(self._fresh()) * float(q[proposal.token]) < float(p[proposal.token]):
                return proposal.token
            residual = xp.clip(p - q, 0, None)
            p = residual if float(residual.max()) > 0 else p
        return int((p * xp.exp(gumbel(self._fresh(), p))).argmax())

    def beliefs(self, scores: Array, position: int) -> Array:
        return softmax(scores)

    def forget(self, committed: int) -> None:
        pass

    def _fresh(self) -> int:
        self._draws += 1
        return key_of(*self._stream, self._draws)


def proposal_of(token: int, logits: Array, scores: Array, beliefs: Array) -> Proposal:
    """A drafter's token, with how sure it is and what else it might have said."""
    likely = namespace(beliefs).where(beliefs > _RUNNER_UP)[0]
    others = zip(likely.tolist(), beliefs[likely].tolist(), strict=True)
    runners_up = tuple((other, belief) for other, belief in others if other != token)
    return Proposal(token, float(beliefs.max()), logits, scores, runners_up)


def make_rule(name: str, sampling: Sampling, choice: int) -> Rule:
    """When greedy, the two rules are the same."""
    assert sampling.seed is not None
    if name == "classical" and not sampling.greedy:
        return Classical(sampling.seed, choice)
    return SharedNoise(sampling, sampling.seed, choice)
