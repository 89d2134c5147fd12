"""Acceptance rules: how a level chooses its token, given what the level below proposed."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from specrouter.models.arrays import beside, namespace, peak, pick, softmax
from specrouter.models.executor import Array
from specrouter.sampling.noise import gumbel, key_of, uniform
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.settings import Sampling


class Rule(Protocol):
    """Works on [row][token], where row i chooses the token at `positions[i]`."""

    def choose(self, scores: Array, positions: list[int], below: Sequence[Proposal]) -> Array:
        """Each row's token. `below` are for the first rows, and are accepted if the same."""

    def leads(self, scores: Array, positions: list[int]) -> Array:
        """Their softmax is a drafter's confidence that the next level will choose each token."""

    def forget(self, committed: int) -> None:
        """Drops what is kept for positions below `committed`."""


class SharedNoise:
    """The token is argmax(scores + noise), and the noise belongs to the position.

    A level's choice never depends on the proposal, so the output is the target's own.
    """

    def __init__(self, sampling: Sampling, seed: int, choice: int = 0) -> None:
        self._sampling = sampling
        self._stream = (seed, choice)
        # By position and device: logarithms round differently between devices.
        self._noise: dict[tuple[int, object], Array] = {}

    def choose(self, scores: Array, positions: list[int], below: Sequence[Proposal]) -> Array:
        return self._noisy(scores, positions).argmax(-1)

    def leads(self, scores: Array, positions: list[int]) -> Array:
        # On the scale of logits, the winner's lead says how large an error it would survive.
        if self._sampling.greedy:
            return scores
        noisy = self._noisy(scores, positions)
        noisy *= self._sampling.temperature
        return noisy

    def forget(self, committed: int) -> None:
        self._noise = {key: noise for key, noise in self._noise.items() if key[0] >= committed}

    def key(self, position: int) -> int:
        return key_of(*self._stream, position)

    def _noisy(self, scores: Array, positions: list[int]) -> Array:
        if self._sampling.greedy:
            return scores
        keys = [(position, scores.device) for position in positions]
        for key in keys:
            if key not in self._noise:
                self._noise[key] = gumbel(self.key(key[0]), scores[0])
        noisy = namespace(scores).stack([self._noise[key] for key in keys])
        noisy += scores
        return noisy


class Classical:
    """Accepts with probability min(1, p/q), and otherwise samples from max(0, p − q).

    The token is then distributed as p, so p is the q of the next level. Every draw takes fresh
    noise: the proposal's own would bias the residual.
    """

    def __init__(self, seed: int, choice: int = 0) -> None:
        self._stream = ("classical", seed, choice)
        self._draws = 0

    def choose(self, scores: Array, positions: list[int], below: Sequence[Proposal]) -> Array:
        xp, p = namespace(scores), softmax(scores)
        # A row with no proposal has q = 0 and a draw of NaN, so it samples from p.
        q, proposed = xp.zeros_like(p), np.zeros(len(p), dtype=np.int64)
        draws = np.full(len(p), np.nan, dtype=np.float32)
        for row, proposal in enumerate(below):
            proposed[row], draws[row] = proposal.token, uniform(self._fresh())
            if proposal.scores is None:
                q[row, proposal.token] = 1
            else:
                q[row] = beside(softmax(proposal.scores), p)
        tokens = beside(proposed, p)
        accepted = beside(draws, p) * pick(q, tokens) < pick(p, tokens)
        residual = xp.clip(p - q, 0, None)
        residual = xp.where(peak(residual) > 0, residual, p)
        noise = xp.stack([gumbel(self._fresh(), p[0]) for _ in positions])
        return xp.where(accepted, tokens, (residual * xp.exp(noise)).argmax(-1))

    def leads(self, scores: Array, positions: list[int]) -> Array:
        return scores

    def forget(self, committed: int) -> None:
        pass

    def _fresh(self) -> int:
        self._draws += 1
        return key_of(*self._stream, self._draws)


def make_rule(name: str, sampling: Sampling, choice: int) -> Rule:
    """When greedy, the two rules are the same."""
    assert sampling.seed is not None
    if name == "classical" and not sampling.greedy:
        return Classical(sampling.seed, choice)
    return SharedNoise(sampling, sampling.seed, choice)
