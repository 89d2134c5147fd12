"""What each request wants drawn from a pass, and the one call that draws it all.

The work stays on the logits' device. Only a few numbers cross to the host, in one transfer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from specrouter.kv.transcript import Branch
from specrouter.models.arrays import beside, namespace, to_host, top_of_softmax
from specrouter.models.executor import Array
from specrouter.sampling.divergence import Divergence, divergences
from specrouter.sampling.logprobs import Logprob, measure_logprobs, read_logprobs
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.rules import Rule
from specrouter.sampling.sampler import Sampler

LIKELIEST = 5  # A token and its runners-up. A sixth is hardly ever likelier than the floor below.
_RUNNER_UP = 0.04  # The least confidence that is worth a row of the target.
NOT_FINITE = "its logits are not finite; its weights may hold NaN"

_Groups = list[list[Array]]  # Small arrays, first on the device and then on the host.


def rows_of(tokens: list[int], count: int) -> list[Branch]:
    """The rows of the last `count` tokens."""
    return [Branch(at, tokens[at]) for at in range(len(tokens) - count, len(tokens))]


@dataclass
class Chooser:
    """One request's way of choosing tokens, the same at every level."""

    sampler: Sampler
    rule: Rule
    logprobs: int | None = None  # How many alternatives the target reports for each token.

    def settle(self, tokens: list[int]) -> None:
        """These tokens are final."""
        self.rule.forget(len(tokens))
        if self.sampler.constraint:
            self.sampler.constraint.settle(tokens)


class Draw(NamedTuple):
    """Asks for the token after each row, as a list of `Proposal`."""

    chooser: Chooser
    tokens: list[int]
    rows: Sequence[Branch]
    below: Sequence[Proposal] = ()  # The level below's, for the first rows.
    drafting: bool = False  # Whether to give confidences and runners-up, or else any logprobs.
    measure: bool = False  # Whether to give divergences from `below`.


class Scoring(NamedTuple):
    """Asks for the `Logprob` of a given token after each row."""

    tokens: list[int]
    alternatives: int


def draw_all(wishes: Sequence[tuple[Draw | Scoring, Array]], logits: Array) -> list[Any]:
    """Each wish comes with its rows of the pass's `logits`, and gets its answer or its error."""
    begun = [_attempt(_begin, *wish) for wish in wishes]
    sound = [each[0] for each in begun if not isinstance(each, Exception)]
    # Even with nothing to fetch the device is waited for, so that the pass's time is its own.
    flat = [array for groups in sound for group in groups for array in group]
    arrays = iter(to_host(flat or [logits[:1, :1].sum()]))
    answers = []
    for (wish, rows), each in zip(wishes, begun, strict=True):
        if not isinstance(each, Exception):
            groups, scores = each
            fetched = [[next(arrays) for _ in group] for group in groups]
            each = _attempt(_finish, wish, rows, scores, fetched)
        answers.append(each)
    return answers


def _attempt(function: Any, *arguments: object) -> Any:
    try:
        with np.errstate(invalid="ignore"):  # `_finish` reports logits that are not finite.
            return function(*arguments)
    except Exception as error:
        return error


def _begin(wish: Draw | Scoring, logits: Array) -> tuple[_Groups, Array]:
    """The numbers to fetch, and the scores."""
    if isinstance(wish, Scoring):
        numbers = measure_logprobs(logits, beside(wish.tokens, logits), wish.alternatives)
        return [[logits.max()], numbers], None
    chooser, positions = wish.chooser, [row.position + 1 for row in wish.rows]
    scores = chooser.sampler.scores(logits, wish.tokens, wish.rows)
    chosen = chooser.rule.choose(scores, positions, wish.below)
    beliefs, logprobs, distances = list[Array](), list[Array](), list[Array]()
    if wish.drafting:
        beliefs += top_of_softmax(chooser.rule.leads(scores, positions), LIKELIEST)
    elif chooser.logprobs is not None:
        logprobs += measure_logprobs(logits, chosen, chooser.logprobs)
    if places := measured(wish):
        xp, sampling = namespace(logits), chooser.sampler.sampling
        theirs = xp.stack([beside(wish.below[i].logits, logits) for i in places])
        ours = xp.stack([logits[i] for i in places])
        distances += divergences(theirs, ours, 0 if sampling.greedy else sampling.temperature)
    return [[logits.max()], logprobs, [chosen], beliefs, distances], scores


def _finish(
    wish: Draw | Scoring, logits: Array, scores: Array, fetched: _Groups
) -> list[Proposal] | list[Logprob]:
    [largest], logprobs, *rest = fetched
    if not np.isfinite(largest):
        raise FloatingPointError(NOT_FINITE)
    if isinstance(wish, Scoring):
        return read_logprobs(*logprobs)
    [chosen], beliefs, distances = rest
    own = [Proposal(int(token), 1.0, logits[i], scores[i]) for i, token in enumerate(chosen)]
    own = list(map(believed, own, *beliefs)) if beliefs else own
    for i, logprob in enumerate(read_logprobs(*logprobs) if logprobs else ()):
        own[i] = own[i]._replace(logprob=logprob)
    for i, *numbers in zip(measured(wish), *distances, strict=True):
        own[i] = own[i]._replace(divergence=Divergence(*map(float, numbers)))
    return own


def believed(proposal: Proposal, confidences: Array, likely: Array) -> Proposal:
    """With its drafter's confidence in each of the likeliest tokens, in order."""
    others = zip(map(int, likely), confidences.tolist(), strict=True)
    runners_up = tuple((t, c) for t, c in others if c > _RUNNER_UP and t != proposal.token)
    return proposal._replace(confidence=float(confidences[0]), runners_up=runners_up)


def measured(draw: Draw) -> list[int]:
    return [i for i, p in enumerate(draw.below) if draw.measure and p.logits is not None]
