"""Sampling as it is defined: it reads the whole text, sorts every logit and draws all the noise.

Seeded answers have been these since the first release, so this file does not follow the package.
"""

import math

import numpy as np

from specrouter.sampling.noise import gumbel, key_of


def scores(logits, sampling, text, prompt_length):
    """One row's, after `text`."""
    s, logits = sampling, logits.copy()
    for token, bias in s.logit_bias.items():
        logits[token] += np.float32(bias)
    first = 0 if s.repeat_last_n < 0 else max(0, len(text) - s.repeat_last_n)
    text = np.array(text, np.int64)
    repeated, penalty = np.unique(text[first:]), s.repetition_penalty
    seen = logits[repeated]
    logits[repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
    counted, counts = np.unique(text[max(first, prompt_length) :], return_counts=True)
    logits[counted] -= (s.presence_penalty + s.frequency_penalty * counts).astype(np.float32)
    if s.greedy:
        return logits
    scores = (logits - logits.max()) / s.temperature
    ranked = -np.sort(-scores)[: s.top_k if s.top_k > 0 else None]
    floor = ranked[(cumulative(ranked)[:-1] < s.top_p).sum() if s.top_p < 1 else -1]
    scores = np.where(scores >= floor, scores, -math.inf)
    return np.where(scores >= math.log(s.min_p), scores, -math.inf) if s.min_p else scores


def cumulative(ranked):
    weights = np.exp(ranked)
    return (weights / weights.sum()).cumsum()


def noisy(scores, sampling, position):
    """The token is the argmax of these."""
    if sampling.greedy:
        return scores
    return gumbel(key_of(sampling.seed, 0, position), scores) + scores
