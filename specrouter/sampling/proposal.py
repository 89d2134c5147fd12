"""A token on its way up a chain."""

from typing import NamedTuple

from specrouter.models.executor import Array
from specrouter.sampling.divergence import Divergence
from specrouter.sampling.logprobs import Logprob


class Proposal(NamedTuple):
    """A tentative token, as the highest level that has seen it left it."""

    token: int
    confidence: float  # In [0, 1]. The planner learns what acceptance each value stands for.
    logits: Array | None = None  # None if no model made it: its drafter was certain of it.
    scores: Array | None = None  # The classical rule needs them.
    runners_up: tuple[tuple[int, float], ...] = ()  # Other likely tokens, with their confidences.
    divergence: Divergence | None = None  # From the level below, where that was measured.
    logprob: Logprob | None = None  # From the target, where the request asks for it.
    proposer: str = ""  # The lowest level that proposed it.
