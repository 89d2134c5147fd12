"""Reads the levels, steps and minimums out of GGUF's quantised types, on any device."""

import torch

from specrouter.backends.triton.matrix import Levels

# The bytes of a block. It holds 256 weights in the types that end in K or XS, and otherwise 32.
_BYTES = {
    **{"Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34, "IQ4_NL": 18},
    **{"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "IQ4_XS": 136},
}
# What IQ4's sixteen codes stand for. They become levels of eight bits.
_CODES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def read_levels(dtype: str, rows: torch.Tensor) -> Levels:
    """`rows` is [output][byte], as the file has it."""
    blocks = rows.view(-1, _BYTES[dtype])
    bits, *parts = (_long if dtype.endswith(("_K", "_XS")) else _short)(dtype, blocks)
    levels, steps, minimums = (p if p is None else p.reshape(len(rows), -1) for p in parts)
    assert levels is not None and steps is not None
    return Levels(bits, levels, steps, minimums)


def _short(dtype: str, blocks: torch.Tensor) -> Levels:
    step = _half(blocks, 0)
    if dtype == "Q8_0":
        return Levels(8, blocks[:, 2:] ^ 128, step)
    low = _fields(blocks[:, -16:], 4, 16)
    if dtype == "IQ4_NL":
        return Levels(8, _decoded(low), step)
    minimum = -_half(blocks, 2) if dtype.endswith("_1") else None  # These types add theirs.
    if dtype.startswith("Q4"):
        return Levels(4, low, step, minimum)
    return Levels(5, low | _fields(blocks[:, -20:-16], 1, 1) << 4, step, minimum)


def _long(dtype: str, blocks: torch.Tensor) -> Levels:
    """Each group has small integers, by which the block's step and minimum are multiplied."""
    if dtype == "Q2_K":
        small, levels = blocks[:, :16], _fields(blocks[:, 16:80], 2, 32)
        return Levels(4, levels, _half(blocks, 80) * (small & 15), _half(blocks, 82) * (small >> 4))
    if dtype == "Q3_K":
        levels = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
        small = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
        return Levels(4, levels + 4, _half(blocks, 108) * (small.float() - 32))
    if dtype == "Q6_K":
        levels = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
        return Levels(6, levels, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))
    if dtype == "IQ4_XS":
        small = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
        levels = _decoded(_fields(blocks[:, 8:], 4, 16))
        return Levels(8, levels, _half(blocks, 0) * (small.float() - 32))
    # Q4_K and Q5_K keep eight steps and eight minimums, of six bits each, in twelve bytes.
    first, second, rest = blocks[:, 4:16].chunk(3, dim=1)
    steps = _half(blocks, 0) * torch.cat([first & 63, rest & 15 | first >> 6 << 4], dim=1)
    minimums = _half(blocks, 2) * torch.cat([second & 63, rest >> 4 | second >> 6 << 4], dim=1)
    low = _fields(blocks[:, -128:], 4, 32)
    if dtype == "Q4_K":
        return Levels(4, low, steps, minimums)
    return Levels(5, low | _fields(blocks[:, 16:48], 1, 32) << 4, steps, minimums)


def _fields(stored: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """The file takes `run` bytes at a time: first the lowest field of each, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)
    runs = stored.reshape(len(stored), -1, 1, run)
    return (runs >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def _half(blocks: torch.Tensor, place: int) -> torch.Tensor:
    return blocks[:, place : place + 2].contiguous().view(torch.float16).float()


def _decoded(codes: torch.Tensor) -> torch.Tensor:
    levels = torch.tensor([code + 128 for code in _CODES], dtype=torch.uint8, device=codes.device)
    return levels[codes.int()]
