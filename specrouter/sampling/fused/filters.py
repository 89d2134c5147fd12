"""Top-k and top-p without a sort.

A token's depth is how far its score lies below the greatest. Read as integers, the bits of depths
have their order. Each filter keeps the tokens down to the least depth at which their number, or
their weight, reaches its goal, so ties are all kept. That depth is found four bits at a time: in
each stage, every block tallies its tokens against sixteen limits, and the next stage adds the
blocks up, in order. Stages 0 to 7 are top-k's, and 8 to 15 are top-p's, over what top-k kept.
"""

import triton.language as tl

from specrouter.backends.triton.launch import inlined, kernel
from specrouter.sampling.fused.fields import TEMPERATURE, TOP_K, TOP_P, WORDS, real

STAGES = 8  # Of each filter.
LIMITS = 16
_STAGES, _LIMITS = tl.constexpr(STAGES), tl.constexpr(LIMITS)
_DEEPEST = tl.constexpr(2**31 - 1)


@inlined
def depths_of(
    scores: tl.tensor, peaks: tl.tensor, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Of this program's block."""
    first, blocks = tl.program_id(0).to(tl.int64) * tl.num_programs(1), tl.arange(0, BLOCKS)
    greatest = tl.load(peaks + 2 * (first + blocks) + 1, blocks < tl.num_programs(1), float("-inf"))
    values = tl.load(scores + (first + tl.program_id(1)) * BLOCK + tl.arange(0, BLOCK))
    return tl.abs(tl.max(greatest, 0) - values)  # Never −0.


@inlined
def _shift(stage: tl.tensor) -> tl.tensor:
    """The bits below this stage's. A depth has 31, so the last stage needs only eight limits."""
    return tl.maximum(27 - 4 * (stage % _STAGES), 0)


@inlined
def _added(tallies: tl.tensor, stage: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """`tallies` is [line][stage][block][limit]."""
    blocks, count = tl.arange(0, BLOCKS)[:, None], tl.num_programs(1)
    first = (tl.program_id(0).to(tl.int64) * 2 * _STAGES + stage) * count
    cells = tallies + (first + blocks) * _LIMITS + tl.arange(0, _LIMITS)[None, :]
    return tl.sum(tl.load(cells, blocks < count, 0.0), 0)


@inlined
def _narrowed(
    line: tl.tensor, tallies: tl.tensor, found: tl.tensor, stage: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    """The bits that are known after a stage. `found` is [line][stage]: those known before it."""
    if stage < _STAGES:
        goal = tl.load(line + TOP_K).to(tl.float32)
    else:  # The first stage's last limit takes in every token.
        goal = real(line + TOP_P) * tl.max(_added(tallies, _STAGES, BLOCKS), 0)
    short = tl.sum((_added(tallies, stage, BLOCKS) < goal).to(tl.int32), 0)
    before = tl.load(found + tl.program_id(0) * 2 * _STAGES + stage)
    return before + (tl.minimum(short, _LIMITS - 1) << _shift(stage))


@inlined
def deepest_kept(
    line: tl.tensor, tallies: tl.tensor, found: tl.tensor, BLOCKS: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    """The bits of that depth, by top-k and, with `TOP`, by top-p too."""
    deepest = tl.full([], _DEEPEST, tl.int32)
    last = tl.full([], _STAGES - 1, tl.int32)
    if tl.load(line + TOP_K) > 0:
        deepest = _narrowed(line, tallies, found, last, BLOCKS)
    if TOP and real(line + TOP_P) < 1:
        deepest = tl.minimum(deepest, _narrowed(line, tallies, found, last + _STAGES, BLOCKS))
    return deepest


@kernel("scores", "tallies")
def tally(
    table: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    found: tl.tensor,
    stage: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line = table + tl.program_id(0) * WORDS
    if tl.where(stage < _STAGES, tl.load(line + TOP_K) == 0, real(line + TOP_P) >= 1):
        return
    known = stage * 0
    if stage % _STAGES > 0:
        known = _narrowed(line, tallies, found, stage - 1, BLOCKS)
    step = tl.program_id(0).to(tl.int64) * 2 * _STAGES + stage
    tl.store(found + step, known, tl.program_id(1) == 0)

    depths = depths_of(scores, peaks, BLOCKS, BLOCK)
    bits, weights = depths.to(tl.int32, bitcast=True), tl.full([BLOCK], 1.0, tl.float32)
    if stage >= _STAGES:
        kept = bits <= deepest_kept(line, tallies, found, BLOCKS, False)
        weights = tl.where(kept, tl.exp(-depths / real(line + TEMPERATURE)), 0.0)
    limits = tl.arange(0, _LIMITS)
    within = ((bits - known) >> _shift(stage))[None, :] <= limits[:, None]
    into = tallies + (step * tl.num_programs(1) + tl.program_id(1)) * _LIMITS + limits
    tl.store(into, tl.sum(tl.where(within, weights[None, :], 0.0), 1))
