"""Builds the Triton model that an architecture describes."""

from collections.abc import Callable
from typing import Any

import torch

from specrouter.backends.kv_store import KvMemory
from specrouter.backends.triton import model
from specrouter.backends.triton.kernels.stream import Joint
from specrouter.backends.triton.parts import attention, delta_net, experts, mlp
from specrouter.backends.triton.weights import Weights
from specrouter.models.lowering import LayerInputs, LoweredBlock, lower
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.feed_forward import Experts, GatedMlp, LayerInput
from specrouter.models.parts.part import Part
from specrouter.models.parts.tensors import Tensors, Vector

PARTS: dict[type[Part], Callable[[Any, Tensors, model.Site], model.Part]] = {
    Attention: attention.AttentionPart,
    DeltaNet: delta_net.DeltaNetPart,
    GatedMlp: mlp.gated_mlp,
    Experts: experts.ExpertsPart,
    LayerInput: mlp.layer_input,
}


def assemble(weights: Weights, memory: KvMemory, layers: int) -> model.Model:
    """Of the first layers. Raises ValueError if the weights do not fit their description."""
    shape, lowered = weights.source.architecture, lower(weights.source, layers)
    return model.Model(
        weights.dtype,
        shape.norm_epsilon,
        weights.whole(lowered.embedding),
        shape.embedding_scale,
        _layer_inputs(lowered.layer_inputs, weights) if lowered.layer_inputs else None,
        [
            [_block(block, model.Site(weights, memory, index, [])) for block in layer]
            for index, layer in enumerate(lowered.layers)
        ],
        weights.place([lowered.final_norm]),
        weights.stack([lowered.head]),
        float(shape.logit_cap),
    )


def _block(block: LoweredBlock, site: model.Site) -> model.Block:
    def placed(gains: Vector) -> torch.Tensor | None:
        return site.weights.place(gains) if len(gains) else None

    reads = [site.norm(branch.before) for branch in block.branches]
    parts = [PARTS[type(b.part)](b.part, b.tensors, site) for b in block.branches]
    if len(parts) > 2 or len(set(map(len, site.norms))) > 1:
        raise ValueError("one of its blocks has a form that the kernels lack")
    shape, afters = site.weights.source.architecture, [placed(b.after) for b in block.branches]
    scale = float(shape.block_scale)
    joint = Joint(shape.norm_epsilon, afters, placed(block.after), scale, block.carry)
    gains = site.weights.place(site.norms) if len(site.norms[0]) else None
    return model.Block(gains, list(zip(reads, parts, strict=True)), joint)


def _layer_inputs(inputs: LayerInputs, weights: Weights) -> model.LayerInputs:
    shape, width, gains = weights.source.architecture, len(inputs.norm), weights.place(inputs.norm)
    # The projection is divided by √width before its norm, where only the epsilon feels it.
    joint = Joint(shape.norm_epsilon * shape.width, (), gains, width**-0.5, (width / 2) ** 0.5)
    table, projection = weights.whole(inputs.table), weights.stack([inputs.projection])
    return model.LayerInputs(table, projection, joint, width)
