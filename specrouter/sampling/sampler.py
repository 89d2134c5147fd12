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
        self._biased = np.array(list(sampling.logit_bias), dtype=np.int64)
        self._biases = np.array(list(sampling.logit_bias.values()), dtype=np.float32)

    def scores(self, logits: Array, tokens: list[int], rows: Sequence[Branch]) -> Array:
        """Log-weights for what follows each row: `tokens` up to its position, then its token."""
        s = self.sampling
        penalised = s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
        too_soon = rows[0].position + 1 - self._prompt_length < s.min_tokens
        if penalised or too_soon or s.logit_bias or self.constraint:
            logits = logits + 0  # A copy.
            for own, row in zip(logits, rows, strict=True):
                if s.logit_bias:
                    own[beside(self._biased, own)] += beside(self._biases, own)
                if penalised:
                    self._penalise(own, [*tokens[: row.position], row.token])
                self._forbid(own, tokens, row)
        if s.greedy:
            return logits
        scores = logits - peak(logits)
        scores /= s.temperature
        return self._filtered(scores)

    def _penalise(self, logits: Array, before: list[int]) -> None:
        s = self.sampling
        if s.repetition_penalty != 1:
            ids = beside(np.unique(before), logits)
            seen, penalty = logits[ids], s.repetition_penalty
            logits[ids] = namespace(logits).where(seen > 0, seen / penalty, seen * penalty)
        if (s.presence_penalty or s.frequency_penalty) and len(before) > self._prompt_length:
            ids, counts = np.unique(before[self._prompt_length :], return_counts=True)
            penalties = (s.presence_penalty + s.frequency_penalty * counts).astype(np.float32)
            logits[beside(ids, logits)] -= beside(penalties, logits)

    def _forbid(self, logits: Array, tokens: list[int], row: Branch) -> None:
        """Ends are forbidden before `min_tokens`, unless the grammar allows nothing else."""
        allowed = self.constraint.allowed(tokens, row) if self.constraint else None
        if row.position + 1 - self._prompt_length < self.sampling.min_tokens:
            going_on = np.ones(len(logits), dtype=bool) if allowed is None else allowed.copy()
            going_on[self._ends] = False
            allowed = going_on if going_on.any() else allowed
        if allowed is not None:
            logits[:] = namespace(logits).where(beside(allowed, logits), logits, -math.inf)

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
