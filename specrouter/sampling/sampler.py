"""Turns logits into the distribution to sample from, the same way at every level."""

import math
from collections.abc import Sequence

import numpy as np

from specrouter.kv.transcript import Branch
from specrouter.models.arrays import beside, descending, namespace, peak, pick, softmax
from specrouter.models.executor import Array
from specrouter.sampling.grammar import Constraint, Grammar
from specrouter.sampling.settings import Sampling


class Sampler:
    """A request's sampling settings and grammar, applied at any position of its token list."""

    def __init__(
        self,
        sampling: Sampling,
        prompt_length: int,
        end_tokens: frozenset[int],
        grammar: Grammar | None = None,
    ) -> None:
        self.sampling = sampling
        self.end_tokens = end_tokens
        self.constraint = Constraint(grammar, prompt_length) if grammar else None
        self._prompt_length = prompt_length
        self._ends = np.array(list(end_tokens), dtype=np.int64)
        self.biased = np.array(list(sampling.logit_bias), dtype=np.int64)
        self.biases = np.array(list(sampling.logit_bias.values()), dtype=np.float32)
        self._counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.penalised = self._counts or sampling.repetition_penalty != 1

    def scores(self, logits: Array, tokens: list[int], rows: Sequence[Branch]) -> Array:
        """Log-weights for what follows each row: `tokens` up to its position, then its token."""
        s = self.sampling
        too_soon = rows[0].position + 1 - self._prompt_length < s.min_tokens
        if self.penalised or too_soon or s.logit_bias or self.constraint:
            logits = logits + 0  # A copy.
            for own, row in zip(logits, rows, strict=True):
                if s.logit_bias:
                    own[beside(self.biased, own)] += beside(self.biases, own)
                if self.penalised:
                    self._penalise(own, row.text(tokens))
                if (allowed := self.allowed(tokens, row, len(own))) is not None:
                    own[:] = namespace(own).where(beside(allowed, own), own, -math.inf)
        if s.greedy:
            return logits
        scores = logits - peak(logits)
        scores /= s.temperature
        return self._filtered(scores)

    def penalties(self, before: list[int]) -> tuple[Array, Array, Array]:
        """The tokens that the repetition penalty scales, those that lose an amount, and each's."""
        s, answer = self.sampling, before[self._prompt_length :] if self._counts else []
        repeated = np.unique(np.array(before if s.repetition_penalty != 1 else [], np.int64))
        counted, counts = np.unique(np.array(answer, np.int64), return_counts=True)
        amounts = s.presence_penalty + s.frequency_penalty * counts
        return repeated, counted, amounts.astype(np.float32)

    def allowed(self, tokens: list[int], row: Branch, vocabulary: int) -> Array | None:
        """Ends are forbidden before `min_tokens`, unless the grammar allows nothing else."""
        allowed = self.constraint.allowed(tokens, row) if self.constraint else None
        if row.position + 1 - self._prompt_length < self.sampling.min_tokens:
            going_on = np.ones(vocabulary, dtype=bool) if allowed is None else allowed.copy()
            going_on[self._ends] = False
            allowed = going_on if going_on.any() else allowed
        return allowed

    def _penalise(self, logits: Array, before: list[int]) -> None:
        repeated, counted, amounts = self.penalties(before)
        if len(repeated):
            ids = beside(repeated, logits)
            seen, penalty = logits[ids], self.sampling.repetition_penalty
            logits[ids] = namespace(logits).where(seen > 0, seen / penalty, seen * penalty)
        if len(counted):
            logits[beside(counted, logits)] -= beside(amounts, logits)

    def _filtered(self, scores: Array) -> Array:
        """Top-k, then top-p, then min-p, on scores whose greatest is 0. Ties are all kept."""
        s, xp = self.sampling, namespace(scores)
        if s.top_k > 0 or s.top_p < 1:
            ranked = descending(scores)[:, : min(s.top_k, 2**31) if s.top_k > 0 else None]
            floor = ranked[:, -1]
            if s.top_p < 1:
                floor = pick(ranked, (softmax(ranked).cumsum(-1)[:, :-1] < s.top_p).sum(-1))
            scores = xp.where(scores >= floor[:, None], scores, -math.inf)
        return xp.where(scores >= math.log(s.min_p), scores, -math.inf) if s.min_p else scores
