"""Kernels that make each line's scores: its logits, masked, biased and penalised.

A program takes one block of one line. Lines are padded with −inf to whole blocks.
"""

import triton.language as tl

from specrouter.backends.triton.launch import kernel
from specrouter.sampling.fused.fields import EDITED, EDITS, MASK, REPETITION, SOURCE, WORDS, real


@kernel("scores")
def mask(
    table: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`peaks` is [line][block][the greatest logit or, with NaN, infinity; the greatest score]."""
    index = tl.program_id(0).to(tl.int64)
    line, extras = table + index * WORDS, table + tl.num_programs(0) * WORDS
    program = index * tl.num_programs(1) + tl.program_id(1)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = logits + tl.load(line + SOURCE).to(tl.int64) * stride
    values = tl.load(row + token, token < VOCABULARY, float("-inf"))
    tl.store(peaks + 2 * program, tl.max(tl.where(values == values, values, float("inf")), 0))
    start = tl.load(line + MASK)
    bits = tl.load(extras + start + token // 32, token < tl.where(start < 0, 0, VOCABULARY), -1)
    values = tl.where((bits >> token % 32 & 1) == 1, values, float("-inf"))
    tl.store(scores + program * BLOCK + tl.arange(0, BLOCK), values)


@kernel("scores")
def edit(table: tl.tensor, scores: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Here a block is of a line's edits, which name no token twice."""
    index = tl.program_id(0).to(tl.int64)
    line, extras = table + index * WORDS, table + tl.num_programs(0) * WORDS
    number = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, words = number < tl.load(line + EDITED), extras + tl.load(line + EDITS) + 4 * number
    edited = scores + index * SIZE + tl.load(words, live, 0)
    values = tl.load(edited, live, 0.0) + tl.load(words + 1, live, 0).to(tl.float32, bitcast=True)
    factor = tl.where(tl.load(words + 2, live, 0) == 1, real(line + REPETITION), 1.0)
    values = tl.where(values > 0, tl.div_rn(values, factor), values * factor)
    tl.store(edited, values - tl.load(words + 3, live, 0).to(tl.float32, bitcast=True), live)


@kernel("scores")
def find_peaks(scores: tl.tensor, peaks: tl.tensor, BLOCK: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(
        peaks + 2 * program + 1, tl.max(tl.load(scores + program * BLOCK + tl.arange(0, BLOCK)), 0)
    )
