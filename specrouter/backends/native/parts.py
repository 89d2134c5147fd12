"""The native code for each kind of part. The arithmetic is in csrc/parts/."""

from collections.abc import Callable
from typing import Any

from specrouter.backends.coverage import ACTIVATIONS
from specrouter.backends.native import _core
from specrouter.backends.native.weights import Weights
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.feed_forward import Experts, GatedMlp, LayerInput, SigmoidExperts
from specrouter.models.parts.part import Part
from specrouter.models.parts.tensors import Tensors


def _attention(part: Attention, tensors: Tensors, weights: Weights, layer: int) -> object:
    return _core.SelfAttention(
        inputs=weights.stack(*tensors.inputs),
        output=weights.matrix(tensors.output),
        heads=part.heads,
        kv_heads=part.kv_heads,
        dim=part.head_dim,
        made=part.kv_projections,
        layer=layer if part.reads is None else part.reads,
        window=part.window,
        rope=weights.source.architecture.ropes.index(part.rope) if part.rope else -1,
        scale=part.scale,
        gated=part.gated,
        growth=part.growth,
        period=part.period,
        **tensors.vectors,
    )


def _delta_net(part: DeltaNet, tensors: Tensors, weights: Weights, layer: int) -> object:
    return _core.DeltaNet(
        inputs=weights.stack(*tensors.inputs),
        output=weights.matrix(tensors.output),
        key_heads=part.key_heads,
        heads=part.heads,
        key_dim=part.key_dim,
        dim=part.value_dim,
        layer=layer,
        tiled=part.tiled,
        **tensors.vectors,
    )


def _mlp(part: GatedMlp, tensors: Tensors, weights: Weights, layer: int) -> _core.Mlp:
    inputs = weights.stack(*tensors.inputs, *filter(None, [tensors.gate]))
    return _core.Mlp(inputs, weights.matrix(tensors.output), _activation(part), bool(part.gate))


def _experts(part: Experts, tensors: Tensors, weights: Weights, layer: int) -> object:
    return _core.Experts(
        weights.whole(*tensors.inputs),
        tensors.vectors["router_norm"],
        [_mlp(part.each, expert, weights, layer) for expert in tensors.experts],
        tensors.vectors["scales"],
        _core.Scoring[part.scoring],
        part.chosen,
        part.normalised,
    )


def _layer_input(part: LayerInput, tensors: Tensors, weights: Weights, layer: int) -> object:
    gate, output = weights.matrix(*tensors.inputs), weights.matrix(tensors.output)
    return _core.LayerInput(gate, output, _activation(part), layer)


def _activation(part: GatedMlp | LayerInput) -> _core.Activation:
    return _core.Activation[ACTIVATIONS[part.activation]]


PARTS: dict[type[Part], Callable[[Any, Tensors, Weights, int], object]] = {
    Attention: _attention,
    DeltaNet: _delta_net,
    GatedMlp: _mlp,
    Experts: _experts,
    SigmoidExperts: _experts,
    LayerInput: _layer_input,
}
