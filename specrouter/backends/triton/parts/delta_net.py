"""The gated delta rule, row by row: its chunked form would round otherwise for each cut of a text.

A state stays at its base, which no rollback passes, and the local pages keep the inputs of the rows
after it. Each span replays those, and then its own, through the same loop.
"""

import torch
import triton.language as tl

from specrouter.backends.batch import LINE_FIELDS
from specrouter.backends.triton.kernels.product import gated, summed
from specrouter.backends.triton.kernels.stream import normalised
from specrouter.backends.triton.launch import block, inlined, kernel, programs, tiling
from specrouter.backends.triton.model import Pass, Site
from specrouter.backends.triton.parts.attention import copy_forks
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.tensors import Tensors

_HELD = 4096  # Numbers of a state that one program keeps in registers: 32 for each thread.
_RECORDED = 512  # Columns of one program.


class DeltaNetPart:
    def __init__(self, shape: DeltaNet, tensors: Tensors, site: Site) -> None:
        weights, like = site.weights, site.like
        self.shape = shape
        self.inputs, self.output = weights.stack(tensors.inputs), weights.stack([tensors.output])
        self.vectors = {name: weights.place(values) for name, values in tensors.vectors.items()}
        self.epsilon = weights.source.architecture.norm_epsilon
        # [1][slot][channels, rates, steps]
        self.journal = site.memory.local.layer(site.layer, 1, shape.kept, like)
        self.matrices, self.tails = site.memory.states(site.layer, shape.state, like)

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        """A row of the first product is the results' gates, and then what the journal keeps."""
        scratch, batch, vectors = current.scratch, current.local, self.vectors
        projected = current.multiply("projected", self.inputs, inputs)
        shape, (splits, rows, stride) = self.shape, projected.shape
        values, used = shape.heads * shape.value_dim, shape.channels + 2 * shape.heads
        recorded = scratch("recorded", rows, shape.kept, dtype=self.journal.dtype)
        results = scratch("recalled", rows, values)
        out = scratch("attended", rows, values, dtype=self.journal.dtype)
        product = {"SPLITS": splits, "STRIDE": stride}
        heads = {"HEADS": shape.heads, "KEY_HEADS": shape.key_heads, "VALUE_DIM": shape.value_dim}

        tiles = tiling(min(used, _RECORDED))
        _record(
            (programs(rows, tiles["ITEMS"]), programs(used, tiles["BLOCK"])),
            *(recorded, self.journal, projected, batch.slots, rows),
            **{"START": values, "USED": used, "KEPT": shape.kept} | product | tiles,
        )
        copy_forks(self.journal, batch)
        keys = block(shape.key_dim)
        columns = min(block(shape.value_dim), _HELD // keys)
        together = min(block(shape.heads), _HELD // (keys * columns))
        grid = programs(shape.heads, together), programs(shape.value_dim, columns)
        _recur(
            (batch.shape.lines, *grid),
            *(results, recorded, self.journal, self.matrices, self.tails, vectors["convolution"]),
            *(vectors["decays"], vectors["decay_biases"]),
            *(batch.lines, batch.tables, batch.positions),
            KEY_DIM=shape.key_dim,
            TAPS=shape.taps,
            KEPT=shape.kept,
            PAGE=PAGE_SIZE,
            FIELDS=LINE_FIELDS,
            ITEMS=together,
            KEYS=keys,
            COLUMNS=columns,
            num_stages=1,
            **heads,
        )
        tiles = tiling(shape.value_dim)
        _release(
            (programs(rows * shape.heads, tiles["ITEMS"]),),
            *(out, results, projected, vectors["norm"], batch.counts, rows),
            **{"TILED": shape.tiled, "EPSILON": self.epsilon} | heads | product | tiles,
        )
        return current.multiply(role, self.output, out)


@kernel("inputs", "journal", "projected")
def _record(
    inputs: tl.tensor,
    journal: tl.tensor,
    projected: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    START: tl.constexpr,
    USED: tl.constexpr,
    KEPT: tl.constexpr,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """A row that the state takes in within this pass may have no page, so `inputs` has them too."""
    row = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)).to(tl.int64)[:, None]
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live, size = (row < rows) & (index < USED), rows.to(tl.int64) * STRIDE
    values = summed(projected, row * STRIDE + START + index, live, size, SPLITS)
    values = values.to(inputs.dtype.element_ty)
    tl.store(inputs + row * KEPT + index, values, live)
    tl.store(journal + tl.load(slots + row, row < rows, 0) * KEPT + index, values, live)


@inlined
def _inputs_at(
    position: tl.tensor,
    added: tl.tensor,
    journal: tl.tensor,
    tail: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    base: tl.tensor,
    KEPT: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """`added` is where the inputs at `start` are, and `tail` ends just before those at `base`."""
    page = tl.load(table + position // PAGE, (position >= base) & (position < start), 0)
    kept = journal + (page * PAGE + position % PAGE) * KEPT
    kept = tl.where(position >= base, kept, tail + (position - base) * KEPT)
    return tl.where(position >= start, added + (position - start) * KEPT, kept)


@inlined
def _weighed(
    inputs: tl.tensor, weights: tl.tensor, places: tl.tensor, live: tl.tensor
) -> tl.tensor:
    return tl.load(inputs + places, live, 0.0).to(tl.float32) * tl.load(weights + places, live, 0.0)


@inlined
def _unit(vectors: tl.tensor) -> tl.tensor:
    return vectors / tl.sqrt(tl.sum(vectors * vectors, 1) + 1e-6)[:, None]


@kernel("results", "inputs", "journal", "matrices", "tails", "convolution")
def _recur(
    results: tl.tensor,
    inputs: tl.tensor,
    journal: tl.tensor,
    matrices: tl.tensor,
    tails: tl.tensor,
    convolution: tl.tensor,
    decays: tl.tensor,
    biases: tl.tensor,
    lines: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    KEY_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    PAGE: tl.constexpr,
    FIELDS: tl.constexpr,
    ITEMS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """One span, for some columns of some heads: the columns of a state do not mix."""
    line = lines + FIELDS * tl.program_id(0)
    first, count = tl.load(line), tl.load(line + 1)
    if count == 0:
        return
    table, start = tables + tl.load(line + 2), tl.load(positions + first)
    source, base = tl.load(line + 3), tl.load(line + 4)
    into, until = tl.load(line + 5), tl.load(line + 6)
    added, tail = inputs + first * KEPT, tails + (source + 1) * (TAPS - 1) * KEPT

    head = (tl.program_id(1) * ITEMS + tl.arange(0, ITEMS))[:, None]
    dims = tl.arange(0, KEYS)[None, :]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    keyed, valued = (head < HEADS) & (dims < KEY_DIM), (head < HEADS) & (columns < VALUE_DIM)
    channels = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    at_query = head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    at_key = at_query + KEY_HEADS * KEY_DIM
    at_value = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    cells = ((head * KEY_DIM + dims) * VALUE_DIM)[:, :, None] + columns[:, None, :]
    held, size = keyed[:, :, None] & valued[:, None, :], HEADS * KEY_DIM * VALUE_DIM
    state = tl.zeros([ITEMS, KEYS, COLUMNS], tl.float32)
    if source >= 0:
        state = tl.load(matrices + source * size + cells, held, 0.0)
    decay, bias = (
        tl.load(decays + head, head < HEADS, 0.0),
        tl.load(biases + head, head < HEADS, 0.0),
    )

    for position in range(base, start + count):
        query = tl.zeros([ITEMS, KEYS], tl.float32)
        key = tl.zeros([ITEMS, KEYS], tl.float32)
        value = tl.zeros([ITEMS, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = base * 0 + position + tap + 1 - TAPS
            place = _inputs_at(earlier, added, journal, tail, table, start, base, KEPT, PAGE)
            weights = convolution + tap * channels
            there = head < tl.where(earlier >= 0, HEADS, 0)  # Zeros come before a text.
            query += _weighed(place, weights, at_query, keyed & there)
            key += _weighed(place, weights, at_key, keyed & there)
            value += _weighed(place, weights, at_value, valued & there)
        query, key = _unit(gated(query, query)) * KEY_DIM**-0.5, _unit(gated(key, key))
        rate = tl.load(place + channels + head, head < HEADS, 0.0).to(tl.float32)
        step = tl.load(place + channels + HEADS + head, head < HEADS, 0.0).to(tl.float32) + bias
        step = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))  # softplus

        state *= tl.exp(-decay * step)[:, :, None]
        change = gated(gated(value, value) - tl.sum(state * key[:, :, None], 1), rate)
        state += key[:, :, None] * change[:, None, :]
        result = results + ((first + position - start) * HEADS + head) * VALUE_DIM + columns
        if position >= start:
            tl.store(result, tl.sum(state * query[:, :, None], 1), valued)
        if (into >= 0) & (position + 1 == until):
            tl.store(matrices + into * size + cells, state, held)

    if into >= 0:  # Programs that share a key head write the same numbers.
        for back in tl.static_range(1, TAPS):
            last = _inputs_at(until - back, added, journal, tail, table, start, base, KEPT, PAGE)
            kept = tails + ((into + 1) * (TAPS - 1) - back) * KEPT
            if until >= back:
                tl.store(kept + at_query, tl.load(last + at_query, keyed), keyed)
                tl.store(kept + at_key, tl.load(last + at_key, keyed), keyed)
                tl.store(kept + at_value, tl.load(last + at_value, valued), valued)


@kernel("out", "results", "projected", "gains")
def _release(
    out: tl.tensor,
    results: tl.tensor,
    projected: tl.tensor,
    gains: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    TILED: tl.constexpr,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Normalises and gates each head of each row. Padding gets zeros."""
    item = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)).to(tl.int64)[:, None]
    row, head, index = item // HEADS, item % HEADS, tl.arange(0, BLOCK)[None, :]
    live, size = (row < rows) & (index < VALUE_DIM), rows.to(tl.int64) * STRIDE
    values = tl.load(results + item * VALUE_DIM + index, live & (row < tl.load(counts)), 0.0)
    gate = summed(projected, row * STRIDE + head * VALUE_DIM + index, live, size, SPLITS)
    values = normalised(values, gains, VALUE_DIM, EPSILON) * gated(gate, gate)
    if TILED:
        head = head % (HEADS // KEY_HEADS) * KEY_HEADS + head // (HEADS // KEY_HEADS)
    tl.store(out + (row * HEADS + head) * VALUE_DIM + index, values.to(out.dtype.element_ty), live)
