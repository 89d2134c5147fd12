"""Packs a checkpoint's weights for the native kernels."""

from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import NamedTuple, Self

import numpy as np

from specrouter.backends.native import _core
from specrouter.models.sources.source import BLOCKS, FLOATS, Source

FORMATS = FLOATS | {name: name.lower() for name in BLOCKS} | {"Q8_0": "int8", "Q4_0": "int4"}


class Layer(NamedTuple):
    attention_norm: list[float]
    qkv: list[_core.Matrix]  # One, or more if the file holds them in different types.
    output: _core.Matrix
    mlp_norm: list[float]
    gate_up: list[_core.Matrix]
    down: _core.Matrix
    query_norm: list[float]
    key_norm: list[float]
    window: int

    def quantised(self, quantization: str) -> Self:
        return self._replace(
            qkv=[_quantised(matrix, quantization) for matrix in self.qkv],
            output=_quantised(self.output, quantization),
            gate_up=[_quantised(matrix, quantization) for matrix in self.gate_up],
            down=_quantised(self.down, quantization),
        )


@dataclass(frozen=True)
class Weights:
    embedding: _core.Matrix  # As the file has it: only the rows of the tokens at hand are read.
    layers: list[Layer]
    final_norm: list[float]
    head: _core.Matrix
    quantization: str

    def derive(self, quantization: str, layers: int | None) -> Self:
        """The first layers, at a lower precision. Whatever stays the same is shared."""
        change = "none" if quantization == self.quantization else quantization
        return replace(
            self,
            layers=[layer.quantised(change) for layer in self.layers[:layers]],
            head=_quantised(self.head, change),
            quantization=quantization,
        )

    def matrices(self) -> list[_core.Matrix]:
        """Those that a pass reads."""
        own = ([*x.qkv, x.output, *x.gate_up, x.down] for x in self.layers)
        return [*chain.from_iterable(own), self.head]


def pack(source: Source, quantization: str, cpu: _core.Cpu) -> Weights:
    def gains(name: str) -> list[float]:
        return list(source.floats(f"{name}.weight").tolist())

    def if_any(name: str) -> list[float]:
        return list(source.floats(name).tolist()) if name in source.tensors else []

    def matrix(*names: str) -> _core.Matrix:
        dtype = source.tensor(f"{names[0]}.weight").dtype
        if stored := FORMATS.get(dtype):
            parts = [source.rows(f"{name}.weight") for name in names]
        else:
            parts = [source.floats(f"{name}.weight").view(np.uint8) for name in names]
        bias = [number for name in names for number in if_any(f"{name}.bias")]
        return _core.Matrix(cpu, parts, _core.Format[stored or "float32"], bias)

    def stack(*names: str) -> list[_core.Matrix]:
        alike = groupby(names, lambda name: source.tensor(f"{name}.weight").dtype)
        return [matrix(*group) for _, group in alike]

    def layer(prefix: str, window: int) -> Layer:
        return Layer(
            gains(f"{prefix}.input_layernorm"),
            stack(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv")),
            matrix(f"{prefix}.self_attn.o_proj"),
            gains(f"{prefix}.post_attention_layernorm"),
            stack(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
            matrix(f"{prefix}.mlp.down_proj"),
            if_any(f"{prefix}.self_attn.q_norm.weight"),
            if_any(f"{prefix}.self_attn.k_norm.weight"),
            window,
        ).quantised(quantization)

    embedding = matrix("model.embed_tokens")
    tied = source.architecture.tied
    return Weights(
        embedding,
        [
            layer(f"model.layers.{i}", each.mixer.window)
            for i, each in enumerate(source.architecture.layers)
        ],
        gains("model.norm"),
        _quantised(embedding if tied else matrix("lm_head"), quantization),
        quantization,
    )


def _quantised(matrix: _core.Matrix, quantization: str) -> _core.Matrix:
    return matrix if quantization == "none" else matrix.quantise(_core.Format[quantization])
