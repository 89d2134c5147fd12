"""What lies between two blocks, in one launch: one's result joins the stream, and the stream is
normalised for the next."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from specrouter.backends.triton.kernels.product import summed
from specrouter.backends.triton.launch import inlined, kernel, programs, tiling


class Joint(NamedTuple):
    """stream = carry × (stream + scale × the sum of the branches). Any gains may be missing."""

    epsilon: float
    branches: Sequence[torch.Tensor | None] = ()  # The gains of each one's result,
    after: torch.Tensor | None = None  # and of their sum.
    scale: float = 1.0
    carry: float = 1.0


def join(
    stream: torch.Tensor,
    results: Sequence[torch.Tensor],
    joint: Joint,
    gains: torch.Tensor | None,
    out: torch.Tensor,
    picked: torch.Tensor | None = None,
) -> None:
    """Writes [norm][row][width] from `out` on: the new stream under each row of `gains`, or as it
    is with none. With `picked`, only those rows are written, and `stream` stays as it was."""
    (rows, width), tiles = stream.shape, tiling(stream.shape[1])
    count = rows if picked is None else len(picked)
    first, second = (*results, None, None)[:2]
    _join(
        (programs(count, tiles["ITEMS"]),),
        *(stream, first, second, out, *(*joint.branches, None, None)[:2], joint.after, gains),
        *(picked, rows, count, joint.scale, joint.carry),
        FIRST=0 if first is None else len(first),
        SECOND=0 if second is None else len(second),
        NORMS=0 if gains is None else len(gains),
        WIDTH=width,
        EPSILON=joint.epsilon,
        **tiles,
    )


@inlined
def inverse_rms(vectors: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    """A column. Each vector is padded with zeros."""
    return 1 / tl.sqrt(tl.sum(vectors * vectors, 1) / SIZE + EPSILON)[:, None]


@inlined
def normalised(
    vectors: tl.tensor, gains: tl.tensor, SIZE: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    if gains is not None:
        index = tl.arange(0, vectors.shape[1])[None, :]
        vectors *= inverse_rms(vectors, SIZE, EPSILON) * tl.load(gains + index, index < SIZE, 0.0)
    return vectors


@kernel("stream", "first", "second", "out", "first_gains", "second_gains", "after", "gains")
def _join(
    stream: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    first_gains: tl.tensor,
    second_gains: tl.tensor,
    after: tl.tensor,
    gains: tl.tensor,
    picked: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    carry: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    NORMS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    item = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)).to(tl.int64)[:, None]
    index = tl.arange(0, BLOCK)[None, :]
    live, row = (item < count) & (index < WIDTH), item
    if picked is not None:
        row = tl.load(picked + item, item < count, 0)
    places, size = row * WIDTH + index, rows.to(tl.int64) * WIDTH
    values = tl.load(stream + places, live, 0.0)
    if FIRST > 0:
        added = normalised(summed(first, places, live, size, FIRST), first_gains, WIDTH, EPSILON)
        if SECOND > 0:
            other = summed(second, places, live, size, SECOND)
            added += normalised(other, second_gains, WIDTH, EPSILON)
        values = carry * (values + scale * normalised(added, after, WIDTH, EPSILON))
        if picked is None:
            tl.store(stream + places, values, live)
    if NORMS == 0:
        tl.store(out + item * WIDTH + index, values.to(out.dtype.element_ty), live)
    else:
        values *= inverse_rms(values, WIDTH, EPSILON)
        for norm in tl.static_range(NORMS):
            scaled = values * tl.load(gains + norm * WIDTH + index, index < WIDTH, 0.0)
            into = out + (norm * count + item) * WIDTH + index
            tl.store(into, scaled.to(out.dtype.element_ty), live)
