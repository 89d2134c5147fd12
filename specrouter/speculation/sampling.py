"""Turns logits into the distribution to sample from, the same way at every level."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from specrouter.models.arrays import beside, descending, namespace, softmax
from specrouter.models.executor import Array

_COLDEST = 1e-5  # Below this, a temperature means greedy.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0 or −1 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    seed: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST


class Sampler:
    """A request's sampling settings, applied at any position of its token list."""

    def __init__(self, sampling: Sampling, prompt_length: int, end_tokens: frozenset[int]) -> None:
        self.sampling = sampling
        self.end_tokens = end_tokens
        self._prompt_length = prompt_length
        self._biased = np.array(list(sampling.logit_bias), dtype=np.int64)
        self._biases = np.array(list(sampling.logit_bias.values()), dtype=np.float32)

    def scores(self, logits: Array, tokens: list[int], position: int) -> Array:
        """Log-weights for the token at `position`, given `tokens[:position]`."""
        logits = self._adjusted(logits, tokens, position)
        if self.sampling.greedy:
            return logits
        return self._filtered((logits - logits.max()) / self.sampling.temperature)

    def _adjusted(self, logits: Array, tokens: list[int], position: int) -> Array:
        s, xp = self.sampling, namespace(logits)
        penalised = s.presence_penalty or s.frequency_penalty
        too_soon = self.end_tokens and position - self._prompt_length < s.min_tokens
        if not (penalised or too_soon or s.logit_bias or s.repetition_penalty != 1):
            return logits
        logits = logits + 0  # A copy.
        if s.logit_bias:
            logits[beside(self._biased, logits)] += beside(self._biases, logits)
        if s.repetition_penalty != 1:
            ids = beside(np.unique(tokens[:position]), logits)
            seen, penalty = logits[ids], s.repetition_penalty
            logits[ids] = xp.where(seen > 0, seen / penalty, seen * penalty)
        if penalised and position > self._prompt_length:
            ids, counts = np.unique(tokens[self._prompt_length : position], return_counts=True)
            penalties = (s.presence_penalty + s.frequency_penalty * counts).astype(np.float32)
            logits[beside(ids, logits)] -= beside(penalties, logits)
        if too_soon:
            logits[beside(list(self.end_tokens), logits)] = -math.inf
        return logits

    def _filtered(self, scores: Array) -> Array:
        """Top-k, then top-p, then min-p, on scores whose greatest is 0. Ties are all kept."""
        s = self.sampling
        floor = math.log(s.min_p) if s.min_p else -math.inf
        if s.top_k > 0 or s.top_p < 1:
            ranked = descending(scores)[: s.top_k if s.top_k > 0 else None]
            last = len(ranked) - 1
            if s.top_p < 1:
                last = min(last, int((softmax(ranked).cumsum(0) < s.top_p).sum()))
            floor = max(floor, float(ranked[last]))
        if floor == -math.inf:
            return scores
        return namespace(scores).where(scores >= floor, scores, -math.inf)
