"""Temperature, top-k, top-p and min-p, applied to whole rows of logits on any device."""

import math

from specrouter.models.arrays import greatest, namespace, peak, pick, softmax
from specrouter.models.executor import Array
from specrouter.sampling.settings import Sampling


def filtered(logits: Array, sampling: Sampling) -> Array:
    """Scores whose greatest is 0, and −inf for each token that is dropped. Ties are all kept."""
    s, xp = sampling, namespace(logits)
    scores = logits - peak(logits)
    scores /= s.temperature
    if s.top_k > 0 or s.top_p < 1:
        scores = xp.where(scores >= floors(scores, s)[:, None], scores, -math.inf)
    return xp.where(scores >= math.log(s.min_p), scores, -math.inf) if s.min_p else scores


def floors(scores: Array, sampling: Sampling) -> Array:
    """Each row's least score that top-k, and then top-p, keep."""
    ranked = greatest(scores, max(0, sampling.top_k))
    if sampling.top_p >= 1:
        return ranked[:, -1]
    return pick(ranked, (softmax(ranked).cumsum(-1)[:, :-1] < sampling.top_p).sum(-1))
