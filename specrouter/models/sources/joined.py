"""Matrices that transformers keeps as one, and that our parts or a file keep apart."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pieces_of(config: Any, name: str, rows: int) -> dict[str, NDArray[np.intp]]:
    """For one of transformers' tensors: each piece's name, and where its rows lie in the whole.
    Most have no pieces."""
    module, _, kind = name.removesuffix(".weight").rpartition(".")
    if kind == "input_linear":
        found = dict(zip(("gate_proj", "up_proj"), np.split(np.arange(rows), 2), strict=True))
    elif kind in ("in_proj_qkvz", "in_proj_ba"):
        found = _delta_net(config, kind, np.arange(rows).reshape(config.linear_num_key_heads, -1))
    else:
        return {}
    return {f"{module}.{piece}.weight": places for piece, places in found.items()}


def _delta_net(config: Any, kind: str, rows: NDArray[np.intp]) -> dict[str, NDArray[np.intp]]:
    """Qwen3-Next keeps together all that belongs to one key head. `rows` has a line for each."""
    if kind == "in_proj_ba":
        rates, decays = np.split(rows, 2, axis=1)
        return {"in_proj_b": rates.ravel(), "in_proj_a": decays.ravel()}
    queries, keys, rest = np.split(rows, config.linear_key_head_dim * np.array([1, 2]), axis=1)
    values, gates = np.split(rest, 2, axis=1)
    channels = np.concatenate([each.ravel() for each in (queries, keys, values)])
    return {"in_proj_qkv": channels, "in_proj_z": gates.ravel()}
