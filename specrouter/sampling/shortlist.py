"""Draws a token on the CPU from the few that can win, with no sort of the vocabulary.

The token is always the one that `filters.filtered` and the whole row's noise would give. The row is
read once, for the greatest logit of each small group. Only the groups that stand out are opened.
"""

import math
from typing import NamedTuple

import numpy as np

from specrouter.models.arrays import greatest
from specrouter.models.executor import Array
from specrouter.sampling.filters import filtered, floors
from specrouter.sampling.noise import LEAST_NOISE, LUCKY_NOISE, gumbel_of, lucky_tokens
from specrouter.sampling.settings import Sampling

_GROUP = 16
# Two orders of adding up a vocabulary's weights in float32, pairwise, differ by less than this
# fraction: each weight passes through fewer than 48 roundings of 2⁻²⁴.
_ROUNDING = 2.0**-17
_USUAL_FLOOR = -9.0  # Top-p seldom reaches lower, and most of the scores to sort lie there.


class _Shortlist(NamedTuple):
    tokens: Array  # Ascending. They include every token that the filters keep.
    scores: Array
    certain: float  # A token with a lower score than this may not be kept.


def noisy_shortlist(logits: Array, sampling: Sampling, key: int) -> tuple[Array, Array]:
    """Some of a row's tokens, and their scores plus noise. The greatest is the token drawn."""
    if not sampling.has_filters:
        return _unfiltered(logits, sampling.temperature, key)
    if shortlist := _shortlist(logits, sampling):
        if len(shortlist.tokens) == 1:  # It wins whatever its noise.
            return shortlist.tokens, shortlist.scores
        noisy = shortlist.scores + gumbel_of(key, shortlist.tokens)
        if shortlist.scores[noisy.argmax()] >= shortlist.certain:
            return shortlist.tokens, noisy
    [scores] = filtered(logits[None], sampling)
    tokens = np.union1d(scores.argmax(), (scores > -math.inf).nonzero())  # Even with NaN, one.
    return tokens, scores[tokens] + gumbel_of(key, tokens)


def _unfiltered(logits: Array, temperature: float, key: int) -> tuple[Array, Array]:
    """A token that is neither likely nor lucky loses to the likeliest, whatever its noise."""
    likeliest = logits.argmax()
    largest = logits[likeliest]
    reach = 1.01 * (LUCKY_NOISE - LEAST_NOISE) * temperature  # With room for rounding.
    kept = logits >= np.nextafter(largest - np.float32(reach), -np.inf)
    kept[lucky_tokens(key, len(logits))] = kept[likeliest] = True
    tokens = kept.nonzero()[0]
    return tokens, (logits[tokens] - largest) / temperature + gumbel_of(key, tokens)


def _shortlist(logits: Array, s: Sampling) -> _Shortlist | None:
    """None where the groups do not help."""
    if short := -len(logits) % _GROUP:
        logits = np.append(logits, np.full(short, -math.inf, logits.dtype))
    grid = logits.reshape(_GROUP, -1)  # Each column is a group.
    maxima = grid.max(0)
    if not np.isfinite(largest := maxima.max()) or s.top_k > len(maxima):
        return None
    maxima = (maxima - largest) / s.temperature
    min_p_floor = math.log(s.min_p) if s.min_p else -math.inf

    def open_groups(least: float) -> tuple[Array, Array]:
        """Those that hold a score of at least this, and all of their scores."""
        groups = (maxima >= least).nonzero()[0]
        return groups, (grid.take(groups, 1).ravel() - largest) / s.temperature

    if s.top_k > 0:
        groups, scores = open_groups(greatest(maxima, s.top_k)[-1])
        floor = certain = floors(scores[None], s)[0]
    elif s.top_p < 1:
        weights = np.exp(maxima)
        # Together, the tokens below this weigh less than 1 − top_p.
        least = math.log((1 - s.top_p) * weights.sum() / len(logits))
        groups, scores = open_groups(least)
        weights[groups] = 0
        if not (found := _nucleus(scores, least, weights.sum(), s.top_p)):
            return None
        floor, certain = found
    else:
        groups, scores = open_groups(floor := min_p_floor)
        certain = floor
    kept = (scores >= max(floor, min_p_floor)).nonzero()[0]
    members, columns = np.divmod(kept, len(groups))
    return _Shortlist(members * len(maxima) + groups[columns], scores[kept], certain)


def _nucleus(
    scores: Array, least: float, closed: float, top_p: float
) -> tuple[float, float] | None:
    """The lowest and highest that top-p's floor can be, if `scores` reach down to it.

    They include every one from `least` up. `closed` is the weight of the other groups' maxima, so
    it bounds the row's total weight both ways, and the floor only falls as that total grows.
    """
    opened = np.exp(scores).sum()
    totals = (opened + _GROUP * closed) * (1 + _ROUNDING), (opened + closed) * (1 - _ROUNDING)
    for depth in dict.fromkeys((max(least, _USUAL_FLOOR), least)):
        ranked = greatest(scores.compress(scores >= depth))
        lowest, highest = ((np.exp(ranked) / np.array(totals)[:, None]).cumsum(-1) < top_p).sum(-1)
        if lowest < len(ranked):
            return ranked[lowest], ranked[highest]
    return None
