"""Mamba-2: a decaying state for each head, behind a short convolution."""

from dataclasses import dataclass

import numpy as np

from specrouter.models.parts.part import Mixer, Needs, RecurrentState
from specrouter.models.parts.tensors import Reader, Tensors


@dataclass(frozen=True)
class Mamba2(Mixer):
    """Its B and C are called keys and queries here. The heads of a group share them."""

    module: str
    groups: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        return self.heads * self.value_dim + 2 * self.groups * self.key_dim

    @property
    def kept(self) -> int:
        """The inputs, with padding, of a position that the state has yet to take in."""
        return -(-(self.channels + self.heads) // 16) * 16

    @property
    def state(self) -> RecurrentState:
        matrices = self.heads, self.key_dim, self.value_dim
        return RecurrentState(matrices, tail=(self.taps - 1, self.kept))

    def needs(self) -> Needs:
        return Needs(self.heads * self.value_dim, (self.key_dim, self.value_dim))

    def tensors(self, layer: Reader) -> Tensors:
        stored, values = layer.within(self.module), self.heads * self.value_dim
        return Tensors(
            stored.matrices(["in_proj"], values + self.channels + self.heads, layer.width),
            stored.matrix("out_proj", layer.width, values),
            vectors={
                "convolution": stored.convolution("conv1d", self.channels, self.taps),
                "biases": stored.any_vector("conv1d.bias", self.channels),
                "decays": np.exp(stored.vector("A_log", self.heads)),
                "step_biases": stored.vector("dt_bias", self.heads),
                "skips": stored.vector("D", self.heads),
                "norm": stored.vector("norm.weight", values),
            },
        )
