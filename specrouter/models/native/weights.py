"""Packs a checkpoint's weights for the native kernels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from specrouter.errors import SetupError
from specrouter.models.checkpoint import Checkpoint
from specrouter.models.native import _core
from specrouter.models.native.support import FORMATS


class Layer(NamedTuple):
    attention_norm: list[float]
    qkv: _core.Matrix
    output: _core.Matrix
    mlp_norm: list[float]
    gate_up: _core.Matrix
    down: _core.Matrix
    query_norm: list[float]
    key_norm: list[float]
    window: int

    def quantised(self, quantization: str) -> Self:
        matrices = (self.qkv, self.output, self.gate_up, self.down)
        qkv, output, gate_up, down = (_quantised(matrix, quantization) for matrix in matrices)
        return self._replace(qkv=qkv, output=output, gate_up=gate_up, down=down)


@dataclass(frozen=True)
class Weights:
    embedding: _core.Matrix  # Never quantised: only the rows of the tokens at hand are read.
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
        parts = (part for layer in self.layers for part in layer)
        return [*(part for part in parts if isinstance(part, _core.Matrix)), self.head]


def pack(checkpoint: Checkpoint, quantization: str, cpu: _core.Cpu) -> Weights:
    import torch
    from safetensors import safe_open

    def tensor(name: str) -> Any:
        if name not in checkpoint.tensors:
            raise SetupError(f"{checkpoint.source} lacks the tensor {name}; download it again")
        # Opened for each tensor, so that the file's pages never pile up in this process.
        with safe_open(checkpoint.tensors[name].file, "pt") as file:
            return file.get_tensor(name)

    def gains(name: str) -> list[float]:
        return list(tensor(f"{name}.weight").tolist())

    def if_any(name: str) -> list[float]:
        return list(tensor(name).tolist()) if name in checkpoint.tensors else []

    def matrix(*names: str) -> _core.Matrix:
        parts = [tensor(f"{name}.weight").view(torch.uint8).numpy() for name in names]
        stored = FORMATS[checkpoint.tensors[f"{names[0]}.weight"].dtype]
        bias = [number for name in names for number in if_any(f"{name}.bias")]
        return _core.Matrix(cpu, parts, _core.Format[stored], bias)

    def layer(prefix: str, window: int) -> Layer:
        return Layer(
            gains(f"{prefix}.input_layernorm"),
            matrix(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv")),
            matrix(f"{prefix}.self_attn.o_proj"),
            gains(f"{prefix}.post_attention_layernorm"),
            matrix(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
            matrix(f"{prefix}.mlp.down_proj"),
            if_any(f"{prefix}.self_attn.q_norm.weight"),
            if_any(f"{prefix}.self_attn.k_norm.weight"),
            window,
        ).quantised(quantization)

    embedding = matrix("model.embed_tokens")
    tied = checkpoint.tied
    return Weights(
        embedding,
        [layer(f"model.layers.{i}", window) for i, window in enumerate(checkpoint.windows)],
        gains("model.norm"),
        _quantised(embedding if tied else matrix("lm_head"), quantization),
        quantization,
    )


def _quantised(matrix: _core.Matrix, quantization: str) -> _core.Matrix:
    return matrix if quantization == "none" else matrix.quantise(_core.Format[quantization])
