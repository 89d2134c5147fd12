"""Paged attention, split at fixed positions.

Positions are cut into steps, and step s belongs to lane s % 16. Each lane is a program with a
running softmax, and a second kernel merges the lanes. So one long context fills a GPU, and what is
summed with what depends on the position alone. A step that a row cannot see changes no bit.
"""

from collections.abc import Iterable

import torch
import triton.language as tl

from specrouter.backends.batch import TILE_FIELDS, Batch, Terms
from specrouter.backends.triton.kernels.product import capped, gated, summed
from specrouter.backends.triton.launch import Scratch, block, kernel, programs
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.part import Mixer

_LANES = 16  # With the usual eight KV heads, a program for each multiprocessor.
_ROWS = 512  # Attended to at a time: for 32 heads of 128, their lanes take 134 MB.
# Of a step's keys. With its values twice over and the queries, that fits 99 KiB of shared memory.
_STEP_BYTES = 16 << 10
_TILES = 32  # Attended to side by side. A graph has room for a tile a row, and most would be empty.
_MERGED = 256  # The results that one program merges, each from all its lanes.


def tile_of(mixers: Iterable[Mixer], dtype: torch.dtype) -> int:
    """The rows of a span that every layer can attend to together."""
    shapes = {(m.head_dim, m.heads // m.kv_heads) for m in mixers if isinstance(m, Attention)}
    return min((max(1, _step(dim, dtype) // group) for dim, group in shapes), default=1)


def attend(
    scratch: Scratch,
    queries: torch.Tensor,
    stored: torch.Tensor,
    batch: Batch,
    terms: Terms,
    projected: torch.Tensor | None = None,
) -> torch.Tensor:
    """Queries [row][head][dim] give [row][head × dim]. With `projected`, each query is followed
    there by its gate."""
    (rows, heads, key_dim), (kv_heads, capacity, both) = queries.shape, stored.shape
    value_dim, step = both - key_dim, _step(key_dim, queries.dtype)
    out = scratch("attended", rows, heads * value_dim, dtype=queries.dtype)
    mixed = scratch("lanes", min(rows, _ROWS), heads, _LANES, value_dim)
    weights = scratch("lanes' weights", min(rows, _ROWS), heads, _LANES, 2)
    shared = {"HEADS": heads, "VALUE_DIM": value_dim, "STEP": step, "LANES": _LANES}
    shared["VALUE_BLOCK"] = max(16, block(value_dim))
    items = max(1, _MERGED // shared["VALUE_BLOCK"])
    for low in range(0, rows, _ROWS):
        high = min(rows, low + _ROWS)
        _attend(
            (
                min(_TILES, batch.shape.tiles),
                kv_heads,
                min(_LANES, batch.shape.longest // step + 1),
            ),
            *(queries, stored, mixed, weights, batch.positions, batch.tiles, batch.tables),
            *(batch.counts, capacity, low, high),
            SCALE=float(terms.scale),
            WINDOW=terms.window,
            CAP=float(terms.cap),
            GROUP=heads // kv_heads,
            KEY_DIM=key_dim,
            KEY_BLOCK=max(16, block(key_dim)),
            QUERIES=max(step, block(batch.shape.tile * heads // kv_heads)),
            PAGE=PAGE_SIZE,
            FIELDS=TILE_FIELDS,
            num_stages=2,
            **shared,
        )
        _merge(
            (programs((high - low) * heads, items),),
            *(out, mixed, weights, projected, terms.sinks, batch.positions, batch.counts),
            *(rows, low, high),
            SPLITS=0 if projected is None else len(projected),
            STRIDE=0 if projected is None else projected.shape[2],
            ITEMS=items,
            **shared,
        )
    return out


def _step(dim: int, dtype: torch.dtype) -> int:
    """The positions of a step, and the queries of a tile. Tensor cores take no fewer than 16."""
    return max(16, min(64, _STEP_BYTES // (block(dim) * dtype.itemsize)))


@kernel("queries", "stored", "mixed", "weights")
def _attend(
    queries: tl.tensor,
    stored: tl.tensor,
    mixed: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    PAGE: tl.constexpr,
    FIELDS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Tiles' rows within [low, high), against one lane of one KV head."""
    kv_head, lane, index = tl.program_id(1), tl.program_id(2), tl.arange(0, QUERIES)
    key_dims, value_dims = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    head = kv_head * GROUP + index % GROUP
    for number in range(tl.program_id(0), tl.load(counts + 1).to(tl.int32), tl.num_programs(0)):
        tile = tiles + FIELDS * number
        first = tl.maximum(tl.load(tile), low)
        end = tl.minimum(tl.load(tile) + tl.load(tile + 1), high)
        # Queries past the tile's end repeat its last row, and are not stored.
        row = tl.minimum(first + index // GROUP, end - 1)
        position = tl.load(positions + row).to(tl.int32)
        length = tl.max(position, 0) + 1
        if (first < end) & (lane * STEP < length):
            # A row sees the positions below `opening`, and those less than `span` behind it.
            span, opening = length, length * 0
            if WINDOW > 0:
                span = opening + WINDOW
            else:
                reach = tl.load(tile + 3).to(tl.int32)
                span, opening = tl.where(reach > 0, reach, span), tl.where(reach > 0, PAGE, opening)
            begin = tl.maximum(tl.min(position, 0) + 1 - span, 0)
            earliest = begin // STEP
            start = earliest + (lane + LANES - earliest % LANES) % LANES
            # For the opening, lane 0 makes one more turn, which it spends on step 0.
            start -= tl.where((opening > 0) & (lane == 0) & (start > 0), LANES, 0)

            query_at = queries + ((row * HEADS + head) * KEY_DIM)[:, None] + key_dims
            query, table = tl.load(query_at, key_dims < KEY_DIM, 0.0), tables + tl.load(tile + 2)
            top = tl.full([QUERIES], -1e30, tl.float32)
            total = tl.zeros([QUERIES], tl.float32)
            result = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
            for step in range(start, tl.cdiv(length, STEP), LANES):
                seen = tl.where(step < earliest, 0, step) * STEP + tl.arange(0, STEP)
                # Other slots may hold NaN, or be gone.
                written = ((seen >= begin) | (seen < opening)) & (seen < length)
                slot = tl.load(table + seen // PAGE, written, 0) * PAGE + seen % PAGE
                slot += kv_head.to(tl.int64) * capacity
                place = stored + slot[:, None] * (KEY_DIM + VALUE_DIM)
                key = tl.load(place + key_dims, written[:, None] & (key_dims < KEY_DIM), 0.0)
                value = tl.load(
                    place + KEY_DIM + value_dims, written[:, None] & (value_dims < VALUE_DIM), 0.0
                )
                scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
                if CAP > 0:
                    scores = capped(scores, CAP)
                age = position[:, None] - seen[None, :]
                visible = (age >= 0) & ((age < span) | (seen[None, :] < opening))
                scores = tl.where(visible, scores, float("-inf"))
                higher = tl.maximum(top, tl.max(scores, 1))
                shares = tl.exp(scores - higher[:, None])
                fade = tl.where(higher == top, 1.0, tl.exp(top - higher))
                total, top = total * fade + tl.sum(shares, 1), higher
                result *= fade[:, None]
                result = tl.dot(shares.to(value.dtype), value, result, input_precision="ieee")

            into, real = ((row - low) * HEADS + head) * LANES + lane, index < (end - first) * GROUP
            tl.store(weights + 2 * into, top, real)
            tl.store(weights + 2 * into + 1, total, real)
            results = mixed + (into * VALUE_DIM)[:, None] + value_dims
            tl.store(results, result, real[:, None] & (value_dims < VALUE_DIM))


@kernel("out", "mixed", "weights", "projected")
def _merge(
    out: tl.tensor,
    mixed: tl.tensor,
    weights: tl.tensor,
    projected: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
    ITEMS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """An item is one head of one row. Padding gets zeros."""
    item = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS))[:, None]
    row, head = (low + item // HEADS).to(tl.int64), item % HEADS
    real = row < tl.minimum(high, tl.load(counts))
    lane, dims = tl.arange(0, LANES)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    used, item_lane = lane * STEP <= tl.load(positions + row, real, -1), item * LANES + lane
    tops = tl.load(weights + 2 * item_lane, used, -1e30)
    top = tl.max(tops, 1)[:, None]
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        top = tl.maximum(top, sink)
    fades = tl.exp(tops - top)
    total = tl.sum(fades * tl.load(weights + 2 * item_lane + 1, used, 0.0), 1)[:, None]
    if sinks is not None:
        total += tl.exp(sink - top)
    lanes = mixed + (item_lane * VALUE_DIM)[:, :, None] + dims[:, None, :]
    results = tl.load(lanes, used[:, :, None] & (dims < VALUE_DIM)[:, None, :], 0.0)
    result = tl.sum(results * fades[:, :, None], 1) / tl.where(real, total, 1.0)

    live = (row < high) & (dims < VALUE_DIM)
    if projected is not None:
        gates = row * STRIDE + (2 * head + 1) * VALUE_DIM + dims
        result = gated(result, summed(projected, gates, live, rows.to(tl.int64) * STRIDE, SPLITS))
    tl.store(out + (row * HEADS + head) * VALUE_DIM + dims, result.to(out.dtype.element_ty), live)
