"""Paged attention in Triton. It reads the batch from the device alone, so a graph can hold it."""

from typing import Any

import torch
import triton
import triton.language as tl

from specrouter.backends.transformers.attention import Terms
from specrouter.backends.transformers.batch import Batch
from specrouter.models.executor import PAGE_SIZE


def attend_in_tiles(
    queries: torch.Tensor, stored: torch.Tensor, batch: Batch, terms: Terms
) -> torch.Tensor:
    keys, values = stored.tensor_split([queries.shape[-1]], dim=-1)
    out = queries.new_zeros((queries.shape[1], len(queries), values.shape[-1]))
    with torch.cuda.device(queries.device if queries.is_cuda else -1):
        paged[batch.shape.rows, len(keys)](**arguments(queries, keys, values, out, batch, terms))
    return out


def arguments(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    out: torch.Tensor,
    batch: Batch,
    terms: Terms,
) -> dict[str, Any]:
    group, key_dim, value_dim = len(queries) // len(keys), keys.shape[-1], values.shape[-1]

    def block(size: int) -> int:
        return max(16, 1 << (size - 1).bit_length())

    return {
        "queries": queries,
        "keys": keys,
        "values": values,
        "out": out,
        "sinks": queries if terms.sinks is None else terms.sinks,
        "positions": batch.positions,
        "tiles": batch.tiles,
        "tables": batch.tables,
        "query_head_stride": queries.stride(0),
        "query_row_stride": queries.stride(1),
        "query_dim_stride": queries.stride(2),
        "head_stride": keys.stride(0),
        "slot_stride": keys.stride(1),
        "scale": float(terms.scale),
        "WINDOW": terms.window,
        "CAP": float(terms.cap),
        "SINKS": terms.sinks is not None,
        "HEADS": len(queries),
        "GROUP": group,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "PAGE": PAGE_SIZE,
        "QUERIES": block(batch.shape.tile * group),
        "KEY_BLOCK": block(key_dim),
        "VALUE_BLOCK": block(value_dim),
        # Blocks of keys and values must fit shared memory several times over.
        "STEP": 64 if block(key_dim) * keys.element_size() <= 256 else 16,
    }


def _paged(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    query_dim_stride: tl.tensor,
    head_stride: tl.tensor,
    slot_stride: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One tile of rows against one KV head, with a running softmax over the positions."""
    tile, kv_head = tiles + 3 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    count = tl.load(tile + 1)
    if count > 0:
        index = tl.arange(0, QUERIES)
        key_dims = tl.arange(0, KEY_BLOCK)
        value_dims = tl.arange(0, VALUE_BLOCK)
        # Queries past the tile's end repeat its last row, and are not stored.
        row = tl.load(tile) + tl.minimum(index // GROUP, count - 1)
        head = kv_head * GROUP + index % GROUP
        position = tl.load(positions + row)
        start = head * query_head_stride + row * query_row_stride
        query = tl.load(
            queries + start[:, None] + key_dims[None, :] * query_dim_stride,
            key_dims[None, :] < KEY_DIM,
            0.0,
        )

        top = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
        if SINKS:
            top = tl.load(sinks + head).to(tl.float32)
            total += 1.0
        table, length = tables + tl.load(tile + 2), tl.max(position, 0).to(tl.int32) + 1
        begin = length * 0
        if WINDOW > 0:
            begin = tl.maximum(tl.min(position, 0).to(tl.int32) + 1 - WINDOW, 0)
        for first in range(begin // STEP * STEP, length, STEP):
            seen = first + tl.arange(0, STEP)
            written = (seen >= begin) & (seen < length)  # Other slots may hold NaN, or be gone.
            slot = tl.load(table + seen // PAGE, written, 0) * PAGE + seen % PAGE
            place = (kv_head * head_stride + slot * slot_stride)[:, None]
            key = tl.load(
                keys + place + key_dims[None, :],
                written[:, None] & (key_dims[None, :] < KEY_DIM),
                0.0,
            )
            value = tl.load(
                values + place + value_dims[None, :],
                written[:, None] & (value_dims[None, :] < VALUE_DIM),
                0.0,
            )
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # tanh
            age = position[:, None] - seen[None, :]
            visible = age >= 0
            if WINDOW > 0:
                visible = visible & (age < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            total = total * fade + tl.sum(weights, 1)
            mixed = mixed * fade[:, None] + tl.dot(
                weights.to(value.dtype), value, input_precision="ieee"
            )
            top = higher
        tl.store(
            out + ((row * HEADS + head) * VALUE_DIM)[:, None] + value_dims[None, :],
            (mixed / total[:, None]).to(out.dtype.element_ty),
            (index < count * GROUP)[:, None] & (value_dims[None, :] < VALUE_DIM),
        )


# The index tensors are views at any offset, and each alignment would be compiled anew.
paged = triton.jit(_paged, do_not_specialize_on_alignment=["positions", "tiles", "tables"])
