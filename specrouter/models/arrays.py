"""Lets one piece of code work on numpy arrays and on torch tensors, wherever they are."""

from typing import Any

import numpy as np

from specrouter.models.executor import Array


def namespace(array: Array) -> Any:
    """numpy or torch. Callers keep to the functions that the two spell alike."""
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def beside(values: Any, other: Array) -> Array:
    """`values` as an array on the device of `other`."""
    if isinstance(other, np.ndarray):
        return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    return namespace(other).asarray(values, device=other.device)


def descending(row: Array) -> Array:
    return np.sort(row)[::-1] if isinstance(row, np.ndarray) else row.sort(descending=True).values


def softmax(row: Array) -> Array:
    weights = namespace(row).exp(row - row.max())
    return weights / weights.sum()
