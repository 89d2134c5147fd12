"""A gated delta rule behind a short convolution. Its state is a matrix for each head."""

from dataclasses import dataclass

import numpy as np

from specrouter.models.parts.part import Mixer, Needs, RecurrentState
from specrouter.models.parts.tensors import Reader, Tensors


@dataclass(frozen=True)
class DeltaNet(Mixer):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    # Whether the stored output matrix takes each key head's first value head, then each second...
    tiled: bool = False

    module = "linear_attn"

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def kept(self) -> int:
        """The inputs, with padding, of a position that the state has yet to take in."""
        return -(-(self.channels + 2 * self.heads) // 16) * 16

    @property
    def state(self) -> RecurrentState:
        matrices = self.heads, self.key_dim, self.value_dim
        return RecurrentState(matrices, tail=(self.taps - 1, self.kept))

    def needs(self) -> Needs:
        return Needs(self.heads * self.value_dim, (self.key_dim, self.value_dim))

    def tensors(self, layer: Reader) -> Tensors:
        stored, values = layer.within(self.module), self.heads * self.value_dim
        inputs = ["in_proj_z", "in_proj_qkv", "in_proj_b", "in_proj_a"]
        return Tensors(
            stored.matrices(inputs, values + self.channels + 2 * self.heads, layer.width),
            stored.matrix("out_proj", layer.width, values),
            vectors={
                "convolution": stored.convolution("conv1d", self.channels, self.taps),
                "decays": np.exp(stored.vector("A_log", self.heads)),
                "decay_biases": stored.vector("dt_bias", self.heads),
                "norm": stored.vector("norm.weight", self.value_dim),
            },
        )
