"""Chooses each row's experts, and groups the rows by expert, with no word to the host."""

import torch
import triton.language as tl

from specrouter.backends.triton.kernels import product
from specrouter.backends.triton.kernels.product import Routing, summed
from specrouter.backends.triton.launch import block, kernel, programs, tiling
from specrouter.backends.triton.model import Pass, Site
from specrouter.backends.triton.parts.mlp import gated_mlp
from specrouter.models.parts.feed_forward import Experts
from specrouter.models.parts.tensors import Tensors

_COMPARED = 8192  # Places times experts, at a time: 64 for each thread.


class ExpertsPart:
    def __init__(self, shape: Experts, tensors: Tensors, site: Site) -> None:
        self.shape = shape
        self.router = site.weights.whole(*tensors.inputs)
        self.norm = site.norm(tensors.vectors["router_norm"]) if shape.router_norm else None
        self.scales = site.weights.place(tensors.vectors["scales"])
        self.each = gated_mlp(shape.each, tensors, site)

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        """A row's choices are the splits of its result, so the likeliest is added first."""
        normed = inputs if self.norm is None else current.normed[self.norm]
        routing = self._route(current, current.multiply("scores", [self.router], normed))
        inner = self.each.inner(current, inputs, routing._replace(shares=None))
        out = current.scratch(f"{role}'s choices", len(inner), inputs.shape[1])
        product.multiply(out, self.each.output, inner, current.tile, routing)
        return out.view(self.shape.chosen, *inputs.shape)

    def _route(self, current: Pass, scores: torch.Tensor) -> Routing:
        """Padding uses no expert, so its results are not written."""
        shape, scratch, tile = self.shape, current.scratch, current.tile
        splits, rows, stride = scores.shape
        places, tiles = rows * shape.chosen, tiling(shape.count)
        experts, shares = scratch("experts", places, dtype=torch.int32), scratch("shares", places)
        # Each expert may leave one tile part full.
        most = min(places, places // tile + shape.count)
        members = scratch("members", most, tile, dtype=torch.int32)
        _choose(
            (programs(rows, tiles["ITEMS"]),),
            *(scores, self.scales, experts, shares, current.global_.counts, rows),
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
    this_expert, others = tl.program_id(0), tl.arange(0, BLOCK)
    counts = tl.zeros([BLOCK], tl.int32)
    for first in range(0, places, STEP):
        place = first + tl.arange(0, STEP)
        expert = tl.load(experts + place, place < places, -1)
        counts += tl.sum((expert[None, :] == others[:, None]).to(tl.int32), 1)
    end = tl.sum(tl.where(others < this_expert, tl.cdiv(counts, TILE), 0), 0) * TILE
    for first in range(0, places, STEP):
        place = first + tl.arange(0, STEP)
        mine = (tl.load(experts + place, place < places, -1) == this_expert).to(tl.int32)
        tl.store(members + end + tl.cumsum(mine, 0) - 1, place, mine == 1)
        end += tl.sum(mine, 0)
