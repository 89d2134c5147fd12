"""The kernel for `divergences`."""

import triton.language as tl

from specrouter.backends.triton.launch import inlined, kernel


@inlined
def _spread(
    row: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The greatest logit, its token, and the log of the row's weight beside it."""
    tops, best = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.int32)
    totals = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = tl.load(row + token, token < VOCABULARY, float("-inf"))
        higher, best = tl.maximum(tops, values), tl.where(values > tops, token, best)
        totals *= tl.exp((tops - higher) / temperature)
        totals, tops = totals + tl.exp((values - higher) / temperature), higher
    top = tl.max(tops, 0)
    total = tl.sum(totals * tl.exp((tops - top) / temperature), 0)
    return top, tl.min(tl.where(tops == top, best, VOCABULARY), 0), tl.log(total)


@kernel()
def measure(
    drafters: tl.tensor,
    verifiers: tl.tensor,
    temperatures: tl.tensor,
    results: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One pair of rows gives a total variation and a KL. A temperature of 0 means greedy."""
    pair = tl.program_id(0).to(tl.int64)
    drafter, verifier = drafters + pair * VOCABULARY, verifiers + pair * VOCABULARY
    greedy = tl.load(temperatures + pair) == 0
    temperature = tl.where(greedy, 1.0, tl.load(temperatures + pair))
    q_top, q_best, q_total = _spread(drafter, temperature, VOCABULARY, BLOCK)
    p_top, p_best, p_total = _spread(verifier, temperature, VOCABULARY, BLOCK)
    apart, kl = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        theirs = tl.load(drafter + token, token < VOCABULARY, float("-inf"))
        ours = tl.load(verifier + token, token < VOCABULARY, float("-inf"))
        log_q, log_p = (
            (theirs - q_top) / temperature - q_total,
            (ours - p_top) / temperature - p_total,
        )
        p = tl.exp(log_p)
        apart += tl.abs(p - tl.exp(log_q))
        kl += tl.where(p > 0, p * (log_p - log_q), 0.0)
    variation = tl.minimum(tl.sum(apart, 0) / 2, 1.0)
    tl.store(results + 2 * pair, tl.where(greedy, (p_best != q_best).to(tl.float32), variation))
    tl.store(results + 2 * pair + 1, tl.minimum(tl.maximum(tl.sum(kl, 0), 0.0), 1e4))
