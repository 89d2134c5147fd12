"""Chooses each row's experts, and groups the rows by expert, with no word to the host."""

import torch
import triton.language as tl

from specrouter.backends.batch import Batch
from specrouter.backends.triton.kernels.product import Routing, summed
from specrouter.backends.triton.launch import Scratch, block, kernel, programs, tiling
from specrouter.models.architecture import Experts

_COMPARED = 8192  # Places times experts, at a time: 64 for each thread.


def route(
    scratch: Scratch,
    scores: torch.Tensor,
    shape: Experts,
    scales: torch.Tensor,
    batch: Batch,
    tile: int,
) -> Routing:
    """`scores` is the router's product. Padding uses no expert, so its results are not written."""
    splits, rows, stride = scores.shape
    places, tiles = rows * shape.chosen, tiling(shape.count)
    experts, shares = scratch("experts", places, dtype=torch.int32), scratch("shares", places)
    most = min(places, places // tile + shape.count)  # Each expert may leave one tile part full.
    members = scratch("members", most, tile, dtype=torch.int32)
    _choose(
        (programs(rows, tiles["ITEMS"]),),
        *(scores, scales, experts, shares, batch.counts, rows),
        SPLITS=splits,
        STRIDE=stride,
        EXPERTS=shape.count,
        CHOSEN=shape.chosen,
        CHOICES=block(shape.chosen),
        NORMALISED=shape.normalised,
        **tiles,
    )
    members.fill_(-1)
    step = min(1024, _COMPARED // tiles["BLOCK"])
    _group((shape.count,), experts, members, places, TILE=tile, BLOCK=tiles["BLOCK"], STEP=step)
    return Routing(experts, members, shares)


@kernel("scores")
def _choose(
    scores: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """The likeliest first, and ties go to the lower number. NaN shows in the shares."""
    row = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)).to(tl.int64)[:, None]
    expert, choice = tl.arange(0, BLOCK)[None, :], tl.arange(0, CHOICES)[None, :]
    live, size = (row < rows) & (expert < EXPERTS), rows.to(tl.int64) * STRIDE
    odds = summed(scores, row * STRIDE + expert, live, size, SPLITS)
    odds = tl.where(expert < EXPERTS, odds, float("-inf"))
    odds = tl.exp(odds - tl.max(odds, 1)[:, None])
    total = tl.sum(odds, 1)[:, None]
    chosen = tl.zeros([ITEMS, CHOICES], tl.int32)
    weights = tl.zeros([ITEMS, CHOICES], tl.float32)
    for rank in range(CHOSEN):
        weight = tl.max(odds, 1)[:, None]
        best = tl.min(tl.where(odds == weight, expert, EXPERTS - 1), 1)[:, None]
        chosen = tl.where(choice == rank, best, chosen)
        weights = tl.where(choice == rank, weight, weights)
        odds = tl.where(expert == best, -1.0, odds)
    if NORMALISED:
        total = tl.where(total > 0, tl.sum(weights, 1)[:, None], total)
    place, live = choice * rows + row, (row < rows) & (choice < CHOSEN)
    tl.store(shares + place, weights / total * tl.load(scales + chosen), live)
    tl.store(experts + place, tl.where(row < tl.load(counts), chosen, -1), live)


@kernel()
def _group(
    experts: tl.tensor,
    members: tl.tensor,
    places: tl.tensor,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One expert's places go into the tiles after those of the experts before it."""
    own, others = tl.program_id(0), tl.arange(0, BLOCK)
    counts = tl.zeros([BLOCK], tl.int32)
    for first in range(0, places, STEP):
        place = first + tl.arange(0, STEP)
        expert = tl.load(experts + place, place < places, -1)
        counts += tl.sum((expert[None, :] == others[:, None]).to(tl.int32), 1)
    end = tl.sum(tl.where(others < own, tl.cdiv(counts, TILE), 0), 0) * TILE
    for first in range(0, places, STEP):
        place = first + tl.arange(0, STEP)
        mine = (tl.load(experts + place, place < places, -1) == own).to(tl.int32)
        tl.store(members + end + tl.cumsum(mine, 0) - 1, place, mine == 1)
        end += tl.sum(mine, 0)
