"""Turns logits into the distribution to sample from, the same way at every level."""

import math
from collections.abc import Sequence

import numpy as np

from specrouter.models.arrays import beside, namespace
from specrouter.models.executor import Array
from specrouter.node import Node
from specrouter.sampling.filters import filtered
from specrouter.sampling.grammar import Constraint, Grammar
from specrouter.sampling.settings import Sampling
from specrouter.sampling.token_counts import TokenCounts

_NO_TOKENS = np.empty(0, np.int64)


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
        scales, latest = sampling.repetition_penalty != 1, sampling.repeat_last_n
        counts = sampling.presence_penalty or sampling.frequency_penalty
        self._in_text = TokenCounts(0, prompt_length, latest) if scales else None
        self._in_answer = TokenCounts(prompt_length, prompt_length, latest) if counts else None
        self.penalised = bool(self._in_text or self._in_answer)

    def commit(self, tokens: list[int]) -> None:
        """These are final, and no earlier position will be asked about."""
        for counts in filter(None, (self._in_text, self._in_answer)):
            counts.commit(len(tokens))
        if self.constraint:
            self.constraint.commit(tokens)

    def scores(self, logits: Array, tokens: list[int], rows: Sequence[Node]) -> Array:
        """Log-weights for what follows each row: `tokens` up to its position, then its token."""
        logits = self.adjusted(logits, tokens, rows)
        return logits if self.sampling.greedy else filtered(logits, self.sampling)

    def adjusted(self, logits: Array, tokens: list[int], rows: Sequence[Node]) -> Array:
        """The logits with biases, penalties and masks, but no temperature or filter yet."""
        s = self.sampling
        too_soon = rows[0].position + 1 - self._prompt_length < s.min_tokens
        if self.penalised or too_soon or s.logit_bias or self.constraint:
            logits = logits + 0  # A copy.
            for row_logits, row in zip(logits, rows, strict=True):
                if s.logit_bias:
                    row_logits[beside(self.biased, row_logits)] += beside(self.biases, row_logits)
                if self.penalised:
                    self._penalise(row_logits, tokens, row)
                if (allowed := self.allowed(tokens, row, len(row_logits))) is not None:
                    allowed = beside(allowed, logits)
                    row_logits[:] = namespace(logits).where(allowed, row_logits, -math.inf)
        return logits

    def penalties(self, tokens: list[int], row: Node) -> tuple[Array, Array, Array]:
        """The tokens that the repetition penalty scales, those that lose an amount, and each's."""
        repeated = self._in_text.at(tokens, row)[0] if self._in_text else _NO_TOKENS
        counted, counts = self._in_answer.at(tokens, row) if self._in_answer else [_NO_TOKENS] * 2
        amounts = self.sampling.presence_penalty + self.sampling.frequency_penalty * counts
        return repeated, counted, amounts.astype(np.float32)

    def allowed(self, tokens: list[int], row: Node, vocabulary: int) -> Array | None:
        """Ends are forbidden before `min_tokens`, unless the grammar allows nothing else."""
        allowed = self.constraint.allowed(tokens, row) if self.constraint else None
        if row.position + 1 - self._prompt_length < self.sampling.min_tokens:
            going_on = np.ones(vocabulary, dtype=bool) if allowed is None else allowed.copy()
            going_on[self._ends] = False
            allowed = going_on if going_on.any() else allowed
        return allowed

    def _penalise(self, logits: Array, tokens: list[int], row: Node) -> None:
        repeated, counted, amounts = self.penalties(tokens, row)
        if len(repeated):
            ids = beside(repeated, logits)
            seen, penalty = logits[ids], self.sampling.repetition_penalty
            # It divides a positive logit and multiplies any other, with no branch for each token.
            xp = namespace(logits)
            either = xp.minimum if penalty > 1 else xp.maximum
            logits[ids] = either(seen / penalty, seen * penalty)
        if len(counted):
            logits[beside(counted, logits)] -= beside(amounts, logits)
