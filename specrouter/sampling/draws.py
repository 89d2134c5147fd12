"""What each request wants drawn from a pass, and the one call that draws it all.

The work stays on the logits' device. Only a few numbers cross to the host, in one transfer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from specrouter.models.arrays import beside, namespace, to_host, top_of_softmax
from specrouter.models.executor import Array
from specrouter.node import Node
from specrouter.sampling.divergence import Divergence, divergences
from specrouter.sampling.logprobs import Logprob, measure_logprobs, read_logprobs
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.rules import Rule, SharedNoise
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.shortlist import noisy_shortlist

LIKELIEST = 5  # A token and its runners-up. A sixth is hardly ever likelier than the floor below.
_RUNNER_UP = 0.04  # The least confidence that is worth a row of the target.
NOT_FINITE = "its logits are not finite; its weights may hold NaN"
_UNREACHED = Proposal(-1, 0.0)

_Groups = list[list[Array]]  # Small arrays, first on the device and then on the host.


def rows_of(tokens: list[int], count: int) -> list[Node]:
    """The rows of the last `count` tokens."""
    return [Node(at, tokens[at]) for at in range(len(tokens) - count, len(tokens))]


@dataclass
class Chooser:
    """One request's way of choosing tokens, the same at every level."""

    sampler: Sampler
    rule: Rule
    logprobs: int | None = None  # How many alternatives the target reports for each token.

    def commit(self, tokens: list[int]) -> None:
        """These tokens are final."""
        self.rule.forget(len(tokens))
        self.sampler.commit(tokens)


class Draw(NamedTuple):
    """Asks for the token after each row, as a list of `Proposal`."""

    chooser: Chooser
    tokens: list[int]
    rows: Sequence[Node]
    below: Sequence[Proposal] = ()  # The level below's, for the first rows.
    drafting: bool = False  # Whether to give confidences and runners-up, or else any logprobs.
    measure: bool = False  # Whether to give divergences from `below`.
    # Whether the rows are a tree, of which only the path that the chosen tokens take matters.
    verifying: bool = False


class Scoring(NamedTuple):
    """Asks for the `Logprob` of a given token after each row."""

    tokens: list[int]
    alternatives: int


def draw_all(wishes: Sequence[tuple[Draw | Scoring, Array]], logits: Array) -> list[Any]:
    """Each wish comes with its rows of the pass's `logits`, and gets its answer or its error."""
    if isinstance(logits, np.ndarray):
        return [_attempt(_draw_reached if _is_lazy(w) else _draw, w, rows) for w, rows in wishes]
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


def _is_lazy(wish: Draw | Scoring) -> bool:
    """Under the classical rule, leaving out a row would change the noise of later ones."""
    return isinstance(wish, Draw) and wish.verifying and type(wish.chooser.rule) is SharedNoise


def _draw(wish: Draw | Scoring, logits: Array) -> list[Any]:
    """On the host, where there is nothing to fetch."""
    groups, scores = _begin(wish, logits)
    return _finish(wish, logits, scores, groups)


def _draw_reached(draw: Draw, logits: Array) -> list[Proposal]:
    """Follows the chosen tokens from the first row, and draws nothing for rows off that path."""
    places, found = {node: i for i, node in enumerate(draw.rows)}, [_UNREACHED] * len(draw.rows)
    node = draw.rows[0]
    while (i := places.get(node)) is not None:
        one = draw._replace(rows=[node], below=draw.below[i : i + 1])
        [found[i]] = _draw(one, logits[i : i + 1])
        in_list = not node.stem and draw.tokens[node.position : node.position + 1] == [node.token]
        node = Node(node.position + 1, found[i].token) if in_list else node.then(found[i].token)
    return found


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
    chooser, logprobs, distances = wish.chooser, list[Array](), list[Array]()
    chosen, beliefs, scores = _choose(wish, logits)
    if not wish.drafting and chooser.logprobs is not None:
        logprobs += measure_logprobs(logits, chosen, chooser.logprobs)
    if places := measured(wish):
        xp, sampling = namespace(logits), chooser.sampler.sampling
        theirs = xp.stack([beside(wish.below[i].logits, logits) for i in places])
        ours = xp.stack([logits[i] for i in places])
        distances += divergences(theirs, ours, 0 if sampling.greedy else sampling.temperature)
    return [[logits.max()], logprobs, [chosen], beliefs, distances], scores


def _choose(draw: Draw, logits: Array) -> tuple[Array, list[Array], Array]:
    """Each row's token; a drafter's likeliest tokens and its confidence in them; the scores."""
    sampler, rule = draw.chooser.sampler, draw.chooser.rule
    sampling, positions = sampler.sampling, [row.position + 1 for row in draw.rows]
    if not (isinstance(logits, np.ndarray) and type(rule) is SharedNoise) or sampling.greedy:
        scores = sampler.scores(logits, draw.tokens, draw.rows)
        chosen = rule.choose(scores, positions, draw.below)
        beliefs = top_of_softmax(rule.leads(scores, positions), LIKELIEST) if draw.drafting else ()
        return chosen, list(beliefs), scores
    rows = zip(sampler.adjusted(logits, draw.tokens, draw.rows), positions, strict=True)
    shortlists = [noisy_shortlist(row, sampling, rule.key(position)) for row, position in rows]
    confidences, likely = [], []
    for tokens, noisy in shortlists if draw.drafting else ():
        [chances], [places] = top_of_softmax(noisy[None] * sampling.temperature, LIKELIEST)
        confidences.append(chances)
        likely.append(tokens[places])
    chosen = np.array([tokens[noisy.argmax()] for tokens, noisy in shortlists])
    return chosen, [confidences, likely] if draw.drafting else [], [None] * len(chosen)


def _finish(
    wish: Draw | Scoring, logits: Array, scores: Array, fetched: _Groups
) -> list[Proposal] | list[Logprob]:
    [largest], logprobs, *rest = fetched
    if not np.isfinite(largest):
        raise FloatingPointError(NOT_FINITE)
    if isinstance(wish, Scoring):
        return read_logprobs(*logprobs)
    [chosen], beliefs, distances = rest
    proposals = [Proposal(int(token), 1.0, logits[i], scores[i]) for i, token in enumerate(chosen)]
    proposals = list(map(believed, proposals, *beliefs)) if beliefs else proposals
    for i, logprob in enumerate(read_logprobs(*logprobs) if logprobs else ()):
        proposals[i] = proposals[i]._replace(logprob=logprob)
    for i, *numbers in zip(measured(wish), *distances, strict=True):
        proposals[i] = proposals[i]._replace(divergence=Divergence(*map(float, numbers)))
    return proposals


def believed(proposal: Proposal, confidences: Array, likely: Array) -> Proposal:
    """With its drafter's confidence in each of the likeliest tokens, in order."""
    others = zip(map(int, likely), confidences.tolist(), strict=True)
    runners_up = tuple((t, c) for t, c in others if c > _RUNNER_UP and t != proposal.token)
    return proposal._replace(confidence=float(confidences[0]), runners_up=runners_up)


def measured(draw: Draw) -> list[int]:
    return [i for i, p in enumerate(draw.below) if draw.measure and p.logits is not None]
