"""Kernels that find each line's greatest scores, noise included: each block's, and then all."""

import triton.language as tl

from specrouter.backends.triton.launch import inlined, kernel
from specrouter.sampling import noise
from specrouter.sampling.fused.fields import (
    FLOOR,
    GIVEN,
    KEY_HIGH,
    KEY_LOW,
    RANKS,
    SOURCE,
    TEMPERATURE,
    WORDS,
    real,
)
from specrouter.sampling.fused.filters import deepest_kept, depths_of

_STRIDE = tl.constexpr(noise.STRIDE % 2**64)
_FIRST_SHIFT, _FIRST, _SECOND_SHIFT, _SECOND = (
    tl.constexpr(number % 2**64) for each in noise.ROUNDS for number in each
)


@inlined
def _gumbel(line: tl.tensor, token: tl.tensor) -> tl.tensor:
    """As `noise.gumbel`, from the same bits."""
    low, high = tl.load(line + KEY_LOW).to(tl.int64), tl.load(line + KEY_HIGH).to(tl.int64)
    bits = token.to(tl.uint64) * _STRIDE + (high << 32 | low & 0xFFFFFFFF).to(tl.uint64)
    bits = (bits ^ bits >> _FIRST_SHIFT) * _FIRST
    bits = (bits ^ bits >> _SECOND_SHIFT) * _SECOND
    draws = (bits >> 32).to(tl.uint32).to(tl.float32)
    draws = tl.minimum((draws + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # −log1p(−draws): the quotient makes up for the rounding of `rest`.
    rest = 1 - draws
    return -tl.log(tl.where(rest == 1, draws, tl.log(rest) * draws / (rest - 1)))


@inlined
def _leads(values: tl.tensor, line: tl.tensor) -> tl.tensor:
    """The weights of values whose greatest is 0, on the scale of logits."""
    temperature = real(line + TEMPERATURE)
    return tl.exp(values * tl.where(temperature > 0, temperature, 1.0))


@kernel("scores", "tallies")
def nominate(
    table: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    found: tl.tensor,
    nominees: tl.tensor,
    most: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`nominees` is [line][block][the block's weight beside its greatest; `most` × (value, token)].
    float32 holds any token."""
    line = table + tl.program_id(0) * WORDS
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    token, temperature = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), real(line + TEMPERATURE)
    if temperature > 0:
        depths = depths_of(scores, peaks, BLOCKS, BLOCK)
        kept = depths.to(tl.int32, bitcast=True) <= deepest_kept(line, tallies, found, BLOCKS, True)
        values = -depths / temperature
        kept &= values >= real(line + FLOOR)
        values = tl.where(kept, values + _gumbel(line, token), float("-inf"))
    else:
        values = tl.load(scores + program * BLOCK + tl.arange(0, BLOCK))

    into = nominees + program * (1 + 2 * most)
    weights = tl.where(values > float("-inf"), _leads(values - tl.max(values, 0), line), 0.0)
    tl.store(into, tl.sum(weights, 0))
    for rank in range(tl.load(line + RANKS)):
        value = tl.max(values, 0)
        best = tl.min(tl.where(values == value, token, 1 << 24), 0)
        tl.store(into + 1 + 2 * rank, value)
        tl.store(into + 2 + 2 * rank, best.to(tl.float32))
        values = tl.where(token == best, float("-inf"), values)


@kernel()
def elect(
    table: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    peaks: tl.tensor,
    nominees: tl.tensor,
    results: tl.tensor,
    most: tl.tensor,
    blocks: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`results` is [line][the greatest logit; the line's weight beside its greatest; the given
    token's logit; `most` × (value, token)]. Ties go to the lower token, and even NaN gives one."""
    index, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    line, into, live = table + index * WORDS, results + index * (3 + 2 * most), block < blocks
    nominated = nominees + (index * blocks + block) * (1 + 2 * most)
    tl.store(into, tl.max(tl.load(peaks + 2 * (index * blocks + block), live, float("-inf")), 0))
    firsts = tl.load(nominated + 1, live, float("-inf"))
    weights = tl.load(nominated, live, 0.0) * _leads(firsts - tl.max(firsts, 0), line)
    tl.store(into + 1, tl.sum(weights, 0))

    taken = tl.zeros([BLOCKS], tl.int32)
    for rank in range(tl.load(line + RANKS)):
        values = tl.load(nominated + 1 + 2 * taken, live, float("-inf"))
        tokens, value = tl.load(nominated + 2 + 2 * taken, live, VOCABULARY), tl.max(values, 0)
        token = tl.min(tl.where(values == value, tokens, VOCABULARY), 0)
        taken += (tokens == token).to(tl.int32)
        token = tl.minimum(token, VOCABULARY - 1)
        tl.store(into + 3 + 2 * rank, value)
        tl.store(into + 4 + 2 * rank, token)
        if rank == 0:
            given, row = tl.load(line + GIVEN), tl.load(line + SOURCE).to(tl.int64) * stride
            tl.store(
                into + 2, tl.load(logits + row + tl.where(given < 0, token.to(tl.int32), given))
            )
