"""Attention: queries, keys and values from one product, and their writes to the KV pages."""

import numpy as np
import torch
import triton.language as tl

from specrouter.backends.batch import Batch, Terms
from specrouter.backends.triton.kernels.attention import attend
from specrouter.backends.triton.kernels.product import summed
from specrouter.backends.triton.kernels.stream import inverse_rms
from specrouter.backends.triton.launch import block, kernel, programs, tiling
from specrouter.backends.triton.model import Pass, Site
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.tensors import Tensors

_COPIED = 256  # The most numbers of each slot that one program copies.


class AttentionPart:
    def __init__(self, shape: Attention, tensors: Tensors, site: Site) -> None:
        weights, dim = site.weights, shape.head_dim
        self.shape = shape
        self.inputs, self.output = weights.stack(tensors.inputs), weights.stack([tensors.output])
        norms = [tensors.vectors[f"{kind}_norm"] for kind in ("query", "key", "value")]
        self.gains = weights.place([gains if len(gains) else np.ones(dim) for gains in norms])
        self.normed = sum(1 << kind for kind, gains in enumerate(norms) if len(gains))
        self.frequencies = weights.place(shape.rope.frequencies) if shape.rope else None
        self.epsilon = weights.source.architecture.norm_epsilon
        store = site.memory.local if shape.is_local else site.memory.global_
        layer = site.layer if shape.reads is None else shape.reads
        self.stored = store.layer(layer, shape.kv_heads, 2 * dim, site.like)

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        shape = self.shape
        batch = current.local if shape.is_local else current.global_
        projected = current.multiply("projected", self.inputs, inputs)
        queries = current.rounded("queries", len(inputs), shape.heads, shape.head_dim)
        self._write(queries, projected, batch)
        terms, gates = Terms(shape.scale, shape.window), projected if shape.gated else None
        mixed = attend(current.scratch, queries, self.stored, batch, terms, gates)
        return current.multiply(role, self.output, mixed)

    def _write(self, queries: torch.Tensor, projected: torch.Tensor, batch: Batch) -> None:
        shape, stored, tiles = self.shape, self.stored, tiling(self.shape.head_dim)
        each = shape.heads + 2 * shape.kv_heads * (shape.reads is None)
        _write_heads(
            (programs(len(queries) * each, tiles["ITEMS"]),),
            *(queries, stored, projected, self.gains, self.frequencies),
            *(batch.positions, batch.slots, len(queries), stored.shape[1]),
            SPLITS=len(projected),
            STRIDE=projected.shape[2],
            EACH=each,
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            DIM=shape.head_dim,
            QUERY_SIZE=shape.head_dim * (1 + shape.gated),
            APART=shape.kv_projections - 1,
            NORMED=self.normed,
            EPSILON=self.epsilon,
            HALF=len(shape.rope.frequencies) if shape.rope else 0,
            AMPLITUDE=float(shape.rope.amplitude) if shape.rope else 1.0,
            GROWTH=float(shape.growth),
            PERIOD=shape.period,
            **tiles,
        )
        if shape.reads is None:
            copy_forks(stored, batch)


def copy_forks(stored: torch.Tensor, batch: Batch) -> None:
    """Gives each fork's page what comes before its first row."""
    if copies := batch.shape.copies:
        heads, slots, size = stored.shape
        each = min(_COPIED, block(size))
        _copy_slots(
            (programs(copies, PAGE_SIZE), heads, programs(size, each)),
            *(stored, batch.copied, batch.copies, copies, slots),
            SIZE=size,
            BLOCK=each,
            ITEMS=PAGE_SIZE,
        )


@kernel("queries", "stored", "projected", "gains")
def _write_heads(
    queries: tl.tensor,
    stored: tl.tensor,
    projected: tl.tensor,
    gains: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
    EACH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    APART: tl.constexpr,
    NORMED: tl.constexpr,
    EPSILON: tl.constexpr,
    HALF: tl.constexpr,
    AMPLITUDE: tl.constexpr,
    GROWTH: tl.constexpr,
    PERIOD: tl.constexpr,
    BLOCK: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """An item is one head of one row. Its kind is 0 for a query, 1 for a key and 2 for a value."""
    item = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS))[:, None]
    row, head, index = (item // EACH).to(tl.int64), item % EACH, tl.arange(0, BLOCK)[None, :]
    kind = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    kv_head = tl.maximum(head - HEADS, 0) % KV_HEADS
    kept = HEADS * QUERY_SIZE + ((kind - 1) * APART * KV_HEADS + kv_head) * DIM
    start = row * STRIDE + tl.where(kind == 0, head * QUERY_SIZE, kept)
    live, size = (row < rows) & (index < DIM), rows.to(tl.int64) * STRIDE
    position = tl.load(positions + row, row < rows, 0).to(tl.int32)

    values = summed(projected, start + index, live, size, SPLITS)
    factor = tl.full([ITEMS, 1], 1.0, tl.float32)
    if NORMED > 0:
        normed = (tl.full([ITEMS, 1], NORMED, tl.int32) >> kind & 1) == 1
        factor = tl.where(normed, inverse_rms(values, DIM, EPSILON), factor)
    if GROWTH != 0:
        growth = 1 + GROWTH * tl.log((1 + position // PERIOD).to(tl.float32))
        factor *= tl.where(kind == 0, growth, 1.0)
    values *= factor * tl.load(gains + kind * DIM + index, live, 0.0)
    if HALF > 0:
        turns = live & (kind < 2) & (index < 2 * HALF)
        across = tl.where(index < HALF, index + HALF, index - HALF)
        partners = summed(projected, start + across, turns, size, SPLITS)
        partners *= factor * tl.load(gains + kind * DIM + across, turns, 0.0)
        angle = position.to(tl.float32) * tl.load(frequencies + index % HALF)
        turned = values * tl.cos(angle) + tl.where(index < HALF, -partners, partners) * tl.sin(
            angle
        )
        values = tl.where(turns, AMPLITUDE * turned, values)

    values = values.to(queries.dtype.element_ty)
    tl.store(queries + (row * HEADS + head) * DIM + index, values, live & (kind == 0))
    if EACH > HEADS:
        slot = kv_head.to(tl.int64) * capacity + tl.load(slots + row, row < rows, 0)
        tl.store(stored + (2 * slot + kind - 1) * DIM + index, values, live & (kind > 0))


@kernel("stored")
def _copy_slots(
    stored: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    item = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS))[:, None]
    index = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    source, target = (
        tl.load(sources + item, item < count, 0),
        tl.load(targets + item, item < count, 0),
    )
    head = stored + tl.program_id(1).to(tl.int64) * capacity * SIZE + index
    live = (source != target) & (index < SIZE)
    tl.store(head + target * SIZE, tl.load(head + source * SIZE, live), live)
