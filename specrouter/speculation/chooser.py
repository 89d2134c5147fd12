"""Turns a pass's logits into tokens, on their device. Only a few numbers cross to the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specrouter.kv.transcript import Branch
from specrouter.models.arrays import beside, namespace, top_of_softmax
from specrouter.models.executor import Array
from specrouter.speculation.divergence import Divergence, divergences
from specrouter.speculation.driver import Fetch, Work
from specrouter.speculation.logprobs import measure_logprobs, read_logprobs
from specrouter.speculation.proposal import Proposal
from specrouter.speculation.rules import Rule
from specrouter.speculation.sampling import Sampler

_RUNNERS_UP = 4
_RUNNER_UP = 0.04  # The least confidence that is worth a row of the target.


def rows_of(tokens: list[int], count: int) -> list[Branch]:
    """The rows of the last `count` tokens."""
    return [Branch(at, tokens[at]) for at in range(len(tokens) - count, len(tokens))]


@dataclass
class Chooser:
    """One request's way of choosing tokens, the same at every level."""

    sampler: Sampler
    rule: Rule
    logprobs: int | None = None  # How many alternatives the target reports for each token.

    def choose(
        self,
        logits: Array,
        tokens: list[int],
        rows: Sequence[Branch],
        below: Sequence[Proposal] = (),
        *,
        drafting: bool,
        measure: bool = False,
    ) -> Work[list[Proposal]]:
        """The token after each row. `below` are the proposals for the first rows."""
        positions = [row.position + 1 for row in rows]
        measured = [i for i, p in enumerate(below) if measure and p.logits is not None]
        with np.errstate(invalid="ignore"):  # Logits that are not finite are reported below.
            scores = self.sampler.scores(logits, tokens, rows)
            chosen = self.rule.choose(scores, positions, below)
            groups = [[logits.max(), chosen], [], [], []]
            if drafting:
                groups[1] += top_of_softmax(self.rule.leads(scores, positions), 1 + _RUNNERS_UP)
            elif self.logprobs is not None:
                groups[2] += measure_logprobs(logits, chosen, self.logprobs)
            if measured:
                groups[3] += self._divergences(logits, below, measured)
        (largest, chosen), beliefs, logprobs, distances = yield Fetch(groups)
        if not np.isfinite(largest):
            raise FloatingPointError("its logits are not finite")

        own = [Proposal(int(token), 1.0, logits[i], scores[i]) for i, token in enumerate(chosen)]
        for i, (confidences, likely) in enumerate(zip(*beliefs, strict=True)):
            others = zip(map(int, likely), confidences.tolist(), strict=True)
            runners_up = tuple((t, c) for t, c in others if c > _RUNNER_UP and t != own[i].token)
            own[i] = own[i]._replace(confidence=float(confidences[0]), runners_up=runners_up)
        for i, logprob in enumerate(read_logprobs(*logprobs) if logprobs else ()):
            own[i] = own[i]._replace(logprob=logprob)
        for i, *numbers in zip(measured, *distances, strict=True):
            own[i] = own[i]._replace(divergence=Divergence(*map(float, numbers)))
        return own

    def settle(self, tokens: list[int]) -> None:
        """These tokens are final."""
        self.rule.forget(len(tokens))
        if self.sampler.constraint:
            self.sampler.constraint.settle(tokens)

    def _divergences(
        self, logits: Array, below: Sequence[Proposal], measured: list[int]
    ) -> tuple[Array, Array]:
        xp, sampling = namespace(logits), self.sampler.sampling
        theirs = xp.stack([beside(below[i].logits, logits) for i in measured])
        ours = xp.stack([logits[i] for i in measured])
        return divergences(theirs, ours, 0 if sampling.greedy else sampling.temperature)
