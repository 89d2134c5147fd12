"""The parts that read one position alone: MLPs, and experts made of them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from specrouter.models.parts.part import Needs, Part
from specrouter.models.parts.tensors import Reader, Tensors

# An MLP's first matrices and its last, as each kind of checkpoint names them.
_INPUTS = (["gate_up_proj"], ["input_linear"], ["w1", "w3"], ["gate_proj", "up_proj"])
_OUTPUTS = ("output_linear", "w2")


@dataclass(frozen=True)
class GatedMlp(Part):
    module: str  # Within its layer, as are all names here.
    inner: int
    activation: str
    gate: str = ""  # A matrix with one output, which scales the result through a sigmoid.

    def needs(self) -> Needs:
        return Needs(self.inner, activation=self.activation)

    def tensors(self, layer: Reader) -> Tensors:
        stored = layer.within(self.module)
        inputs = next((names for names in _INPUTS if stored.has(names[0])), _INPUTS[-1])
        return Tensors(
            stored.matrices(inputs, 2 * self.inner, layer.width),
            stored.matrix(stored.first_of(*_OUTPUTS) or "down_proj", layer.width, self.inner),
            self.gate and layer.matrix(self.gate, 1, layer.width),
        )


class UngatedMlp(GatedMlp):
    """One matrix, the activation, and another."""

    def needs(self) -> Needs:
        return Needs(self.inner, activation=f"ungated {self.activation}")

    def tensors(self, layer: Reader) -> Tensors:
        stored = layer.within(self.module)
        return Tensors(
            stored.matrices(["up_proj"], self.inner, layer.width),
            stored.matrix("down_proj", layer.width, self.inner),
        )


@dataclass(frozen=True)
class Experts(Part):
    """A row's best few, each weighed by its share of a softmax over the router's scores."""

    each: GatedMlp  # Expert e is `each.module`.e.
    router: str
    count: int
    chosen: int
    normalised: bool = True  # Whether the chosen ones' shares add up to one.
    router_norm: str = ""  # Its own gains, over √width, in place of its branch's norm.
    scales: str = ""  # A factor for each expert,
    factor: float = 1.0  # and one for all.

    scoring = "softmax"
    latent = 0  # The width of what an expert reads and gives, if it is not the stream's.

    def needs(self) -> Needs:
        return self.each.needs()

    def tensors(self, layer: Reader) -> Tensors:
        scales, norm = np.ones(self.count, np.float32), np.empty(0, np.float32)
        if self.scales:
            scales = layer.vector(self.scales, self.count)
        if self.router_norm:
            norm = layer.vector(self.router_norm, layer.width) * layer.width**-0.5
        mlps = (replace(self.each, module=f"{self.each.module}.{e}") for e in range(self.count))
        return Tensors(
            layer.matrices([self.router], self.count, layer.width),
            vectors={"router_norm": norm, "scales": scales * self.factor},
            experts=[mlp.tensors(layer.of_width(self.latent or layer.width)) for mlp in mlps],
        )


@dataclass(frozen=True)
class SigmoidExperts(Experts):
    """Each expert's share is the sigmoid of its score, whatever the others score."""

    preferences: str = ""  # Added to the sigmoids, but only to choose among the experts.

    scoring = "sigmoid"

    def tensors(self, layer: Reader) -> Tensors:
        plain = super().tensors(layer)
        if not self.preferences:
            return plain
        preferences = layer.vector(self.preferences, self.count)
        return replace(plain, vectors={**plain.vectors, "preferences": preferences})


@dataclass(frozen=True)
class LatentExperts(SigmoidExperts):
    """The experts work in a narrower space. The router still reads the stream."""

    latent: int = 0
    narrowing: str = ""  # The matrices that lead into that space,
    widening: str = ""  # and back.

    def needs(self) -> Needs:
        return self.each.needs()._replace(inner=math.gcd(self.each.inner, self.latent))

    def tensors(self, layer: Reader) -> Tensors:
        plain = super().tensors(layer)
        inputs = *plain.inputs, layer.matrix(self.narrowing, self.latent, layer.width)
        output = layer.matrix(self.widening, layer.width, self.latent)
        return replace(plain, inputs=inputs, output=output)


@dataclass(frozen=True)
class LayerInput(Part):
    """Gates, by the stream, an embedding that the token has for this layer alone."""

    width: int
    activation: str

    def needs(self) -> Needs:
        return Needs(self.width, activation=self.activation)

    def tensors(self, layer: Reader) -> Tensors:
        return Tensors(
            layer.matrices(["per_layer_input_gate"], self.width, layer.width),
            layer.matrix("per_layer_projection", layer.width, self.width),
        )
