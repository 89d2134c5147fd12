"""Reverses what llama.cpp's converter does to weights: rows reordered, and values transformed."""

import numpy as np
from numpy.typing import NDArray

from specrouter.models.architecture import Architecture
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.part import Mixer

# Their files put the two dimensions that rotate together side by side.
_PAIRED = ("llama", "granite", "granitemoe", "granitemoehybrid", "ministral3", "smollm3")


def row_order(architecture: Architecture, name: str, count: int) -> NDArray[np.intp] | None:
    """For each of transformers' rows, the file's."""
    mixer, module = _mixer(architecture, name)
    if isinstance(mixer, Attention):
        paired = architecture.family in _PAIRED and module in ("q_proj", "k_proj")
        order = np.arange(count)
        return order.reshape(-1, mixer.head_dim // 2, 2).swapaxes(1, 2).ravel() if paired else None
    if not isinstance(mixer, DeltaNet) or not mixer.tiled or module in ("norm", "out_proj"):
        return None
    before = mixer.channels - mixer.heads * mixer.value_dim if count == mixer.channels else 0
    return np.concatenate([np.arange(before), before + _by_key_head(mixer, count - before)])


def restored(
    architecture: Architecture, name: str, values: NDArray[np.float32]
) -> NDArray[np.float32]:
    """What cannot be undone while the weights stay in their blocks."""
    mixer, module = _mixer(architecture, name)
    if isinstance(mixer, DeltaNet) and mixer.tiled and module == "out_proj":
        return values[:, _by_key_head(mixer, values.shape[1])]
    if mixer and mixer.state:
        return np.log(-values) if module == "A_log" else values
    gains = name.endswith("norm.weight") or name.startswith("model.pre_fc_norm_")
    return values - np.float32(architecture.norm_offset) if gains else values


def _mixer(architecture: Architecture, name: str) -> tuple[Mixer | None, str]:
    steps = name.split(".")
    mixer = architecture.mixers.get(int(steps[2])) if steps[1:2] == ["layers"] else None
    return (mixer, steps[4]) if mixer and steps[3] == mixer.module else (None, "")


def _by_key_head(net: DeltaNet, count: int) -> NDArray[np.intp]:
    order = np.arange(count).reshape(-1, net.key_heads, count // net.heads)
    return order.swapaxes(0, 1).ravel()
