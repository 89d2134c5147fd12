"""Rows times a matrix, whole or quantised, and a table's rows.

A narrow matrix would leave most of a GPU idle, so its inputs are split at fixed places. The result
is [split][row][output] in float32, and whichever kernel reads it adds the splits up, in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from specrouter.backends.triton.launch import inlined, kernel, programs
from specrouter.backends.triton.matrix import Matrix, Stack

# The rows of a tile: the fewest that tensor cores take, and for larger passes the most that fit
# shared memory beside the weights. Rows are the columns of each `dot`, so both use the same
# instruction and the same order. Whether they give the same bits is checked at load.
TILES = (16, 64)
_OUTPUTS = 64  # Of a tile: one Hopper instruction's, for four warps.
_PROGRAMS = 256  # Two fit each multiprocessor, so the largest cards run this many at once.
_MOST_SPLITS = 8  # Beyond this, adding them up costs more than it saves.
_STEP_BYTES = 256  # Of one row's inputs, taken at a time.
_FEWEST_STEPS = 2  # Of a split.


class Routing(NamedTuple):
    """A place is one row's use of one expert: choice × rows + row."""

    experts: torch.Tensor  # By place.
    members: torch.Tensor  # [tile][...]: places that have the same expert, and then −1.
    shares: torch.Tensor | None  # By place: what its result is multiplied by.


class Ending(NamedTuple):
    """What a product does with its results. All but `odds` need a single split."""

    # Results become activation(gate) × up. The matrix is the gates' above the ups',
    activation: str = ""
    ups: torch.Tensor | None = None  # or else the ups are here, as [row][...],
    column: int = 0  # from this one on.
    odds: torch.Tensor | None = None  # [row][1]: a sigmoid's input, which scales the row.
    cap: float = 0.0  # Results become cap × tanh(result / cap), unless this is 0.


PLAIN = Ending()


def tile_for(rows: int, tiles: Sequence[int]) -> int:
    return next((tile for tile in tiles if rows <= tile), tiles[-1])


def split_shape(stack: Stack, inputs: torch.Tensor) -> tuple[int, int, int]:
    """The best for its results. Their rows are padded, so that each is aligned."""
    outputs, steps = sum(m.outputs for m in stack), stack[0].width // _step(stack[0], inputs)
    wanted = _PROGRAMS // programs(outputs, _OUTPUTS)
    each = programs(steps, max(1, min(wanted, _MOST_SPLITS, steps // _FEWEST_STEPS)))
    return programs(steps, each), len(inputs), programs(outputs, 16) * 16


def multiply(
    out: torch.Tensor,
    stack: Stack,
    inputs: torch.Tensor,
    tile: int,
    routing: Routing | None = None,
    ending: Ending = PLAIN,
) -> None:
    """`out` is [split][row][output] or, for one split, [row][output]. With a routing, it has one
    split and a row for each place."""
    splits, rows, stride = (1, *out.shape)[-3:]
    tiles, column = len(routing.members) if routing else programs(rows, tile), 0
    for matrix in stack:
        step = _step(matrix, inputs)
        _multiply(
            (tiles, programs(matrix.outputs, _OUTPUTS), splits),
            *(inputs, out, *matrix.planes, matrix.bias, *(routing or [None] * 3)),
            *(ending.odds, ending.ups, ending.column, len(inputs), rows),
            OUTPUTS=matrix.outputs,
            WIDTH=matrix.width,
            BITS=matrix.bits,
            GROUP=matrix.group,
            STRIDE=stride,
            COLUMN=column,
            GATED=bool(ending.activation),
            GELU=ending.activation == "gelu",
            UPS=0 if ending.ups is None else ending.ups.shape[1],
            CAP=ending.cap,
            STEP=step,
            STEPS=programs(matrix.width // step, splits),
            TILE=tile,
            BLOCK=_OUTPUTS,
            num_stages=4 if tile == TILES[0] else 3,  # As many as fit 99 KiB of shared memory.
        )
        column += matrix.outputs


def look_up(out: torch.Tensor, table: Matrix, tokens: torch.Tensor, scale: float) -> None:
    """`out` is [row][input], in float32."""
    step = _step(table, out)
    _look_up(
        (programs(len(tokens), TILES[0]), table.width // step),
        *(out, *table.planes, tokens, len(tokens)),
        WIDTH=table.width,
        BITS=table.bits,
        GROUP=table.group,
        SCALE=scale,
        STEP=step,
        TILE=TILES[0],
    )


def _step(matrix: Matrix, inputs: torch.Tensor) -> int:
    """It divides the width, so that no load needs a mask along it."""
    return min(_STEP_BYTES // inputs.element_size(), matrix.width & -matrix.width)


@inlined
def summed(
    splits: tl.tensor, places: tl.tensor, live: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    """Some of a product's results. `size` is that of one split."""
    total = tl.load(splits + places, live, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(splits + split * size + places, live, 0.0)
    return total


@inlined
def gated(values: tl.tensor, odds: tl.tensor) -> tl.tensor:
    return values / (1 + tl.exp(-odds))  # values × sigmoid(odds)


@inlined
def capped(values: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    return CAP - 2 * CAP / (1 + tl.exp(values * (2 / CAP)))  # CAP × tanh(values / CAP)


@inlined
def _by_word(
    plane: tl.tensor,
    outputs: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[output][word]: the step or the minimum of its group."""
    groups = step * (STEP // GROUP) + tl.arange(0, STEP // GROUP)[None, :]
    by_group = tl.load(plane + outputs * (WIDTH // GROUP) + groups).to(tl.float32)[:, :, None]
    by_group = tl.broadcast_to(by_group, [outputs.shape[0], STEP // GROUP, GROUP // 8])
    return tl.reshape(by_group, [outputs.shape[0], STEP // 8])


@inlined
def _field(
    word: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr, MINIMUMS: tl.constexpr
) -> tl.tensor:
    """One of each word's eight weights. Its level stays where it lies, in the mantissa of a float
    whose exponent gives that place the weight 1: a conversion would be eight times as slow."""
    lower, upper, size, least = word
    PLACE: tl.constexpr = FIELD % 4 * 4
    bits = lower >> FIELD // 4 * 16 & 15 << PLACE | (150 - PLACE) << 23
    if BITS > 4:
        MOVE: tl.constexpr = PLACE + 4 - (BITS - 4) * FIELD
        moved = upper << MOVE if MOVE >= 0 else upper >> -MOVE
        bits |= moved & (2**BITS - 16) << PLACE
    raised = bits.to(tl.float32, bitcast=True)
    if MINIMUMS:
        weight = tl.fma(raised - 2.0 ** (23 - PLACE), size, -least)
    else:
        weight = (raised - (2.0 ** (23 - PLACE) + 2 ** (BITS - 1))) * size
    return weight


@inlined
def _pair(
    word: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr, MINIMUMS: tl.constexpr
) -> tl.tensor:
    return tl.join(_field(word, FIELD, BITS, MINIMUMS), _field(word, FIELD + 4, BITS, MINIMUMS))


@inlined
def _weights(
    low: tl.tensor,
    high: tl.tensor,
    steps: tl.tensor,
    minimums: tl.tensor,
    outputs: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[output][input], for the inputs of one step. `outputs` is a column."""
    if BITS == 0:
        weights = tl.load(low + outputs * WIDTH + step * STEP + tl.arange(0, STEP)[None, :])
    else:
        words = outputs * (WIDTH // 8) + step * (STEP // 8) + tl.arange(0, STEP // 8)[None, :]
        lower, upper, least = tl.load(low + words), 0, 0
        if BITS > 4:
            upper = tl.load(high + words).to(tl.int32)
        size = _by_word(steps, outputs, step, WIDTH, GROUP, STEP)
        MINIMUMS: tl.constexpr = minimums is not None
        if MINIMUMS:
            least = _by_word(minimums, outputs, step, WIDTH, GROUP, STEP)
        # Joins keep a word's weights in one thread. A broadcast would load it in eight.
        word = lower, upper, size, least
        even = tl.join(_pair(word, 0, BITS, MINIMUMS), _pair(word, 2, BITS, MINIMUMS))
        odd = tl.join(_pair(word, 1, BITS, MINIMUMS), _pair(word, 3, BITS, MINIMUMS))
        weights = tl.reshape(tl.join(even, odd), [outputs.shape[0], STEP])
    return weights


@kernel("inputs", "out", "low", "high", "steps", "minimums")
def _multiply(
    inputs: tl.tensor,
    out: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    steps: tl.tensor,
    minimums: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    odds: tl.tensor,
    ups: tl.tensor,
    column: tl.tensor,
    given: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMN: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    UPS: tl.constexpr,
    CAP: tl.constexpr,
    STEP: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One tile of rows, one block of outputs and one split. Place p reads row p % `given`."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    split = tl.program_id(2)
    held = tl.minimum(output, OUTPUTS - 1)
    if GATED and UPS == 0:  # Gates and ups take turns.
        held = held // 2 + held % 2 * (OUTPUTS // 2)
    held = held.to(tl.int64)[:, None]
    if members is not None:
        leader = tl.load(members + tl.program_id(0) * TILE)
        if leader < 0:
            return
        row = tl.load(members + row)
        held += tl.load(experts + leader).to(tl.int64) * OUTPUTS
    live = ((row >= 0) & (row < rows))[None, :]
    row_starts = inputs + (row % given).to(tl.int64)[None, :] * WIDTH + tl.arange(0, STEP)[:, None]

    total = tl.zeros([BLOCK, TILE], tl.float32)
    for step in range(split * STEPS, tl.minimum((split + 1) * STEPS, WIDTH // STEP)):
        columns = tl.load(row_starts + step * STEP, live, 0.0)
        weights = _weights(low, high, steps, minimums, held, step, WIDTH, BITS, GROUP, STEP)
        total = tl.dot(weights.to(columns.dtype), columns, total, input_precision="ieee")
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + held), 0.0)
    if shares is not None:
        total *= tl.load(shares + row[None, :], live, 0.0)
    if odds is not None:
        total = gated(total, tl.load(odds + row[None, :], live, 0.0))
    if CAP > 0:
        total = capped(total, CAP)
    live &= output[:, None] < OUTPUTS
    if GATED:
        if UPS == 0:
            total, up = tl.split(tl.permute(tl.reshape(total, [BLOCK // 2, 2, TILE]), (0, 2, 1)))
            output = tl.program_id(1) * (BLOCK // 2) + tl.arange(0, BLOCK // 2)
            live = ((row >= 0) & (row < rows))[None, :] & (output[:, None] < OUTPUTS // 2)
        else:
            up = tl.load(
                ups + row.to(tl.int64)[None, :] * UPS + column + output[:, None], live, 0.0
            )
        opening = total
        if GELU:  # In its tanh form, which is also x times a sigmoid.
            opening = total * (1.5957691216 + 0.0713548163 * total * total)
        total = gated(total, opening) * up
    start = (split.to(tl.int64) * rows + row[None, :]) * STRIDE + COLUMN
    tl.store(out + start + output[:, None], total.to(out.dtype.element_ty), live)


@kernel("out", "low", "high", "steps", "minimums")
def _look_up(
    out: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    steps: tl.tensor,
    minimums: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    STEP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    token, step = tl.load(tokens + row, row < rows, 0), tl.program_id(1)
    weights = _weights(low, high, steps, minimums, token, step, WIDTH, BITS, GROUP, STEP)
    places = row * WIDTH + step * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + places, weights.to(tl.float32) * SCALE, row < rows)
