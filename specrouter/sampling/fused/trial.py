"""The check, once for a device, that the kernels draw what numpy does, whatever the batch."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from specrouter.errors import first_line
from specrouter.models.executor import Array
from specrouter.sampling.draws import Chooser, Draw, Scoring, draw_all, rows_of
from specrouter.sampling.proposal import Proposal
from specrouter.sampling.rules import SharedNoise
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling

log = logging.getLogger(__name__)

_TOLERANCE = 0.05  # numpy's confidences leave out the far tail,
_SPREAD = 8  # which holds under 1% when logits lie this far apart.


@cache
def kernels_work(device: str, vocabulary: int) -> bool:
    """It compiles them too."""
    try:
        _compare(device, vocabulary)
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        log.warning("Sampling on %s runs without its kernels: %s", device, cause)
        return False
    return True


def _compare(device: str, vocabulary: int) -> None:
    import torch

    from specrouter.sampling.fused.drawing import Drawing

    host = np.random.default_rng(0).normal(0, _SPREAD, (4, vocabulary)).astype(np.float32)
    logits = torch.from_numpy(host).to(device)
    likely = np.argsort(-host[0])[:4].tolist()
    expected = draw_all([(wish, host[rows]) for wish, rows in _wishes(host, likely)], host)
    wishes = _wishes(logits, likely)
    together, alone = Drawing(wishes, logits).fetch(), Drawing(wishes[1:2], logits).fetch()
    ours, theirs = _numbers(together), _numbers(expected)
    if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE):
        raise ValueError("their draws differ from numpy's")
    if _numbers(alone) != _numbers(together[1:2]):
        raise ValueError("their draws depend on the batch")


def _wishes(logits: Array, likely: list[int]) -> list[tuple[Draw | Scoring, range]]:
    """Each setting bears on some row's likeliest tokens."""

    def draw(sampling: Sampling, **options: Any) -> Draw:
        sampler = Sampler(sampling, 1, frozenset(likely[3:]))
        chooser = Chooser(sampler, SharedNoise(sampling, 0), logprobs=2)
        return Draw(chooser, likely[:3], rows_of(likely[:3], 1), **options)

    penalised = Sampling(0, frequency_penalty=1, repetition_penalty=1.1, min_tokens=9)
    below = [Proposal(0, 1.0, logits[0])]
    wishes: list[Draw | Scoring] = [
        draw(replace(penalised, logit_bias={likely[1]: 2}), drafting=True),
        draw(Sampling(4, top_p=0.5), below=below, measure=True),
        draw(Sampling(20, top_k=3, min_p=0.1), drafting=True),
        Scoring(likely[:1], 1),
    ]
    return [(wish, range(row, row + 1)) for row, wish in enumerate(wishes)]


def _numbers(answer: Any) -> list[float]:
    if isinstance(answer, Exception):
        raise answer
    if isinstance(answer, Proposal):
        answer = answer.token, answer.confidence, answer.divergence or (), answer.logprob or ()
    return (
        [n for part in answer for n in _numbers(part)]
        if isinstance(answer, list | tuple)
        else [answer]
    )
