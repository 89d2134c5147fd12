"""Attention, over every earlier position or over a sliding window."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from specrouter.models.parts.part import Mixer, Needs
from specrouter.models.parts.tensors import Reader, Tensors


@dataclass(frozen=True)
class Rope:
    # In radians a position. Dimension i pairs with i + len(frequencies), and any others stay.
    frequencies: tuple[float, ...]
    amplitude: float = 1.0


@dataclass(frozen=True)
class Attention(Mixer):
    """Its biases, and the norms of its queries and keys, are there if their tensors are."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int = 0
    rope: Rope | None = None
    reads: int | None = None  # The layer whose keys and values it uses, if it has none of its own.
    keys_are_values: bool = False  # Before their norms and their rotation.
    normalised_values: bool = False
    gated: bool = False  # Each query brings a sigmoid's input, which scales its head's result.
    growth: float = 0.0  # Queries are multiplied by 1 + growth × log(1 + position // period).
    period: int = 0
    input_width: int = 0  # If that is not the stream's, as in an EAGLE-3 head.
    module: str = "self_attn"

    @classmethod
    def like(cls, other: "Attention") -> Self:
        """A variant, with the settings of plain attention."""
        return cls(**vars(other))

    @property
    def kept(self) -> int:
        return self.kept_heads * (self.head_dim + self.value_dim)

    @property
    def kept_heads(self) -> int:
        return self.kv_heads if self.reads is None else 0

    @property
    def kv_projections(self) -> int:
        """How many of keys and values its own matrices make."""
        return 0 if self.reads is not None else 1 if self.keys_are_values else 2

    @property
    def norm_sizes(self) -> tuple[int, int]:
        """How many of its queries' numbers are normalised together, and of its keys'."""
        return self.head_dim, self.head_dim

    def needs(self) -> Needs:
        return Needs(self.heads * self.value_dim, (self.head_dim, self.value_dim))

    def tensors(self, layer: Reader) -> Tensors:
        stored, dim = layer.within(self.module), self.head_dim
        apart = ["q_proj", "k_proj", "v_proj"][: 1 + self.kv_projections]
        inputs = ["qkv_proj"] if stored.has("qkv_proj") else apart
        heads = (1 + self.gated) * self.heads + self.kv_projections * self.kv_heads
        query_size, key_size = self.norm_sizes
        return Tensors(
            stored.matrices(inputs, heads * dim, self.input_width or layer.width),
            stored.matrix(
                stored.first_of("out_proj") or "o_proj", layer.width, self.heads * self.value_dim
            ),
            vectors={
                "query_norm": stored.gains(stored.first_of("q_norm", "q_layernorm"), query_size),
                "key_norm": stored.gains(stored.first_of("k_norm", "k_layernorm"), key_size),
                "value_norm": np.ones(self.value_dim * self.normalised_values, np.float32),
            },
        )


class JointlyNormedAttention(Attention):
    """One norm covers the queries of all its heads, and another their keys."""

    @property
    def norm_sizes(self) -> tuple[int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim


class SinkAttention(Attention):
    """Each head's softmax has one more score, a learnt one, whose share goes to no value."""

    def tensors(self, layer: Reader) -> Tensors:
        plain, sinks = super().tensors(layer), layer.vector(f"{self.module}.sinks", self.heads)
        return replace(plain, vectors={**plain.vectors, "sinks": sinks})
