"""Lets one piece of code work on numpy arrays and on torch tensors, wherever they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from specrouter.models.executor import Array

NEVER = -1e4  # The logit of a token that a drafter does not have.
_TAIL = 9  # Tokens this far below the greatest logit hold next to nothing.


def namespace(array: Array) -> Any:
    """numpy or torch. Callers keep to the functions that the two spell alike."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    import torch

    return torch


def beside(values: Any, other: Array) -> Array:
    """`values` as an array on the device of `other`. A copy to a GPU does not wait for it."""
    if isinstance(other, np.ndarray):
        return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    return namespace(other).asarray(values).to(other.device, non_blocking=other.is_cuda)


def to_host(arrays: Sequence[Array]) -> list[Array]:
    """Small arrays of one device as numpy's, in one transfer. float32 holds any token id."""
    xp = namespace(arrays[0])
    if xp is np:
        return list(arrays)
    flat = xp.cat([array.reshape(-1).float() for array in arrays]).cpu().numpy()
    parts = np.split(flat, np.cumsum([array.numel() for array in arrays[:-1]], dtype=int))
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


# The functions below work along the last axis of [row][token], and never wait for a device.


def peak(rows: Array) -> Array:
    return namespace(rows).amax(rows, axis=-1, keepdims=True)


def greatest(rows: Array, count: int = 0) -> Array:
    """Each row's `count` greatest entries, or with 0 all of them, in descending order."""
    size = rows.shape[-1]
    count = min(count or size, size)
    if not isinstance(rows, np.ndarray):
        return rows.sort(descending=True).values if count == size else rows.topk(count).values
    if count < size:
        rows = np.partition(rows, size - count)[..., size - count :]
    return -np.sort(-rows)


def softmax(rows: Array) -> Array:
    if not isinstance(rows, np.ndarray):
        return rows.softmax(-1)
    weights = np.exp(rows - peak(rows))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_softmax(rows: Array) -> Array:
    if not isinstance(rows, np.ndarray):
        return rows.log_softmax(-1)
    shifted = rows - peak(rows)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def pick(rows: Array, tokens: Array) -> Array:
    """Each row's entry for its own token."""
    return rows[namespace(rows).arange(len(rows), device=rows.device), tokens]


def top(rows: Array, count: int) -> tuple[Array, Array]:
    """The greatest entries, in order, and their tokens."""
    count = min(count, rows.shape[-1])
    if not isinstance(rows, np.ndarray):
        return tuple(rows.topk(count))
    # For a handful, repeated argmax is several times faster than a partition.
    rest, tokens = rows.copy(), np.empty((len(rows), count), dtype=np.int64)
    for place in range(count):
        tokens[:, place] = rest.argmax(-1)
        rest[np.arange(len(rows)), tokens[:, place]] = -np.inf
    return np.take_along_axis(rows, tokens, -1), tokens


def top_of_softmax(rows: Array, count: int) -> tuple[Array, Array]:
    """About `top(softmax(rows), count)`: the far tail may be left out."""
    if not isinstance(rows, np.ndarray):
        return top(softmax(rows), count)
    chances, tokens = np.zeros((len(rows), count), np.float32), np.zeros((len(rows), count), int)
    for i, row in enumerate(rows):
        largest = row.max()
        likely = (row > largest - _TAIL).nonzero()[0]
        weights = np.exp(row[likely] - largest)
        best = np.argsort(-weights)[:count]
        chances[i, : len(best)] = weights[best] / weights.sum()
        tokens[i, : len(best)] = likely[best]
    return chances, tokens
