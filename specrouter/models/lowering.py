"""Lowers an architecture to parts with their tensors, which is all that a back end builds from."""

from typing import NamedTuple

from specrouter.models.architecture import Layer, ResidualBranch
from specrouter.models.parts.feed_forward import LayerInput
from specrouter.models.parts.part import Part
from specrouter.models.parts.tensors import Reader, Tensors, Vector
from specrouter.models.sources.source import Source


class LoweredBranch(NamedTuple):
    before: Vector
    part: Part
    tensors: Tensors
    after: Vector


class LoweredBlock(NamedTuple):
    branches: list[LoweredBranch]
    after: Vector
    carry: float  # The stream is multiplied by this afterwards.


class LayerInputs(NamedTuple):
    """For each layer: a token's row of `table` plus a norm of its projected embedding, over √2."""

    table: str
    projection: str
    norm: Vector  # As wide as one layer's input.


class LoweredModel(NamedTuple):
    embedding: str
    layer_inputs: LayerInputs | None
    layers: list[list[LoweredBlock]]
    final_norm: Vector  # With the logits' scale.
    head: str


def lower(source: Source, layers: int | None = None) -> LoweredModel:
    """Of the first layers, or of all. Raises ValueError if a tensor does not fit its part."""
    shape, stored = source.architecture, Reader(source)
    embedding = stored.matrix("model.embed_tokens", shape.vocabulary, shape.width)
    return LoweredModel(
        embedding,
        _layer_inputs(source),
        [_blocks(layer, layer_of(source, i)) for i, layer in enumerate(shape.layers[:layers])],
        stored.gains("model.norm", shape.width) * shape.logit_scale,
        embedding if shape.tied else stored.matrix("lm_head", shape.vocabulary, shape.width),
    )


def layer_of(source: Source, index: int) -> Reader:
    return Reader(source, f"model.layers.{index}.")


def _blocks(layer: Layer, stored: Reader) -> list[LoweredBlock]:
    def lowered(branch: ResidualBranch) -> LoweredBranch:
        before, after = (stored.gains(name, stored.width) for name in (branch.before, branch.after))
        return LoweredBranch(before, branch.part, branch.part.tensors(stored), after)

    carry = stored.vector(layer.carry, 1).item() if layer.carry else 1.0
    return [
        LoweredBlock(
            list(map(lowered, block.branches)),
            stored.gains(block.after, stored.width),
            carry if block is layer.blocks[-1] else 1.0,
        )
        for block in layer.blocks
    ]


def _layer_inputs(source: Source) -> LayerInputs | None:
    shape, stored = source.architecture, Reader(source, "model.")
    width = next((part.width for part in shape.parts if isinstance(part, LayerInput)), 0)
    if not width:
        return None
    # The table may have spare rows.
    rows = max(shape.vocabulary, source.tensor("model.embed_tokens_per_layer.weight").shape[0])
    return LayerInputs(
        stored.matrix("embed_tokens_per_layer", rows, width * len(shape.layers)),
        stored.matrix("per_layer_model_projection", width * len(shape.layers), shape.width),
        stored.gains("per_layer_projection_norm", width),
    )
