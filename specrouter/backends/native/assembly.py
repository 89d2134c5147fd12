"""Builds the native model that an architecture describes."""

from specrouter.backends.native import _core
from specrouter.backends.native.parts import PARTS
from specrouter.backends.native.weights import Weights
from specrouter.models.architecture import Architecture
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.lowering import LayerInputs, LoweredBlock, lower
from specrouter.models.parts.attention import Attention


def make_stores(architecture: Architecture, capacity: Capacity, kv_dtype: str) -> _core.Stores:
    """Each has a place for every layer, in bytes."""
    kv_type = _core.KvType.int8 if kv_dtype == "int8" else _core.KvType.int16
    global_, local, states = ([0] * len(architecture.layers) for _ in range(3))
    padding = []
    for index, mixer in architecture.mixers.items():
        sizes = local if mixer.is_local else global_
        states[index] = mixer.state.bytes if mixer.state else 0
        if isinstance(mixer, Attention):
            head = _core.kv_head_bytes(kv_type, mixer.head_dim)
            sizes[index] = head * mixer.kept_heads
            # A spare head keeps the same head of successive pages out of the same cache sets.
            padding = [head]
        else:
            sizes[index] = 2 * PAGE_SIZE * mixer.kept  # In float16.
    return _core.Stores(
        _core.KvStore(capacity.pages, global_ + padding * any(global_)),
        _core.KvStore(capacity.local, local + padding * any(local)),
        _core.KvStore(capacity.states, states),
        kv_type,
    )


def make_ropes(architecture: Architecture) -> list[_core.Rope]:
    return [_core.Rope(list(rope.frequencies), rope.amplitude) for rope in architecture.ropes]


def assemble(weights: Weights, stores: _core.Stores, layers: int | None) -> _core.Model:
    """Of the first layers, or of all. Raises ValueError if the weights do not fit."""
    shape, model = weights.source.architecture, lower(weights.source, layers)
    packed = _core.Weights(
        weights.whole(model.embedding),
        shape.embedding_scale,
        _layer_inputs(model.layer_inputs, weights) if model.layer_inputs else None,
        [_block(b, weights, index) for index, layer in enumerate(model.layers) for b in layer],
        model.final_norm,
        weights.matrix(model.head),
        shape.logit_cap,
    )
    return _core.Model(weights.cpu, stores, packed, make_ropes(shape), shape.norm_epsilon)


def _block(block: LoweredBlock, weights: Weights, layer: int) -> _core.ResidualBlock:
    branches = [
        _core.ResidualBranch(before, PARTS[type(part)](part, tensors, weights, layer), after)
        for before, part, tensors, after in block.branches
    ]
    return _core.ResidualBlock(
        branches, block.after, weights.source.architecture.block_scale, block.carry
    )


def _layer_inputs(inputs: LayerInputs, weights: Weights) -> _core.LayerInputs:
    return _core.LayerInputs(
        weights.whole(inputs.table),
        weights.matrix(inputs.projection),
        inputs.norm * 0.5**0.5,
        (len(inputs.norm) / 2) ** 0.5,
        weights.source.architecture.width**-0.5,
    )
