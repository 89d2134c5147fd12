"""The native code for each kind of part. The arithmetic is in csrc/parts/."""

from collections.abc import Callable
from typing import Any

import numpy as np

from specrouter.backends import coverage
from specrouter.backends.native import _core
from specrouter.backends.native.weights import Weights
from specrouter.models.parts.attention import Attention, JointlyNormedAttention, SinkAttention
from specrouter.models.parts.delta_net import DeltaNet
from specrouter.models.parts.feed_forward import (
    Experts,
    GatedMlp,
    LatentExperts,
    LayerInput,
    SigmoidExperts,
    UngatedMlp,
)
from specrouter.models.parts.mamba2 import Mamba2
from specrouter.models.parts.part import Part
from specrouter.models.parts.short_convolution import ShortConvolution
from specrouter.models.parts.tensors import Tensors

ACTIVATIONS = coverage.ACTIVATIONS | {"clamped silu": "clamped", "ungated relu2": "squared"}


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
        **{"sinks": np.empty(0, np.float32), **tensors.vectors},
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


def _mamba2(part: Mamba2, tensors: Tensors, weights: Weights, layer: int) -> object:
    return _core.Mamba2(
        input=weights.matrix(*tensors.inputs),
        output=weights.matrix(tensors.output),
        groups=part.groups,
        heads=part.heads,
        key_dim=part.key_dim,
        dim=part.value_dim,
        layer=layer,
        **tensors.vectors,
    )


def _convolution(part: ShortConvolution, tensors: Tensors, weights: Weights, layer: int) -> object:
    first, last = weights.matrix(*tensors.inputs), weights.matrix(tensors.output)
    return _core.ShortConvolution(input=first, output=last, layer=layer, **tensors.vectors)


def _mlp(part: GatedMlp, tensors: Tensors, weights: Weights, layer: int) -> _core.Mlp:
    inputs = weights.stack(*tensors.inputs, *filter(None, [tensors.gate]))
    return _core.Mlp(inputs, weights.matrix(tensors.output), _activation(part), bool(part.gate))


def _experts(part: Experts, tensors: Tensors, weights: Weights, layer: int) -> object:
    router, *narrowing = tensors.inputs
    return _core.Experts(
        weights.whole(router),
        tensors.vectors["router_norm"],
        [_mlp(part.each, expert, weights, layer) for expert in tensors.experts],
        tensors.vectors["scales"],
        tensors.vectors.get("preferences", np.zeros(part.count, np.float32)),
        _core.Scoring[part.scoring],
        part.chosen,
        part.normalised,
        [weights.matrix(module) for module in (*narrowing, tensors.output) if module],
    )


def _layer_input(part: LayerInput, tensors: Tensors, weights: Weights, layer: int) -> object:
    gate, output = weights.matrix(*tensors.inputs), weights.matrix(tensors.output)
    return _core.LayerInput(gate, output, _activation(part), layer)


def _activation(part: GatedMlp | LayerInput) -> _core.Activation:
    return _core.Activation[ACTIVATIONS[part.needs().activation]]


PARTS: dict[type[Part], Callable[[Any, Tensors, Weights, int], object]] = {
    Attention: _attention,
    JointlyNormedAttention: _attention,
    SinkAttention: _attention,
    DeltaNet: _delta_net,
    Mamba2: _mamba2,
    ShortConvolution: _convolution,
    GatedMlp: _mlp,
    UngatedMlp: _mlp,
    Experts: _experts,
    SigmoidExperts: _experts,
    LatentExperts: _experts,
    LayerInput: _layer_input,
}
