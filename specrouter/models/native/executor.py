"""The native executor: a whole forward pass per call, with the GIL released."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from specrouter.errors import SetupError
from specrouter.models.checkpoint import Checkpoint
from specrouter.models.executor import PAGE_SIZE, Array, Span
from specrouter.models.native import _core
from specrouter.models.native.weights import Weights, pack

assert PAGE_SIZE == _core.PAGE_SIZE


def open_cpu(threads: int, instruction_set: str | None = None) -> tuple[_core.Cpu, str]:
    """The threads that a pool's models share, and the instruction set that they use."""
    available = _core.instruction_sets()
    chosen = instruction_set or available[0]
    if chosen not in available:
        raise SetupError(f"this CPU cannot run {chosen!r}; use {', '.join(available)}")
    return _core.Cpu(threads, chosen), chosen


class NativeExecutor:
    backend = "native"
    device = "cpu"

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, store: _core.KvStore, cpu: _core.Cpu
    ) -> None:
        self.weights = weights
        self._checkpoint = checkpoint
        self._store = store
        self._cpu = cpu
        frequencies, amplitude = _rotation(checkpoint)
        self._model = _core.Model(
            cpu,
            store,
            weights.embedding,
            weights.layers,
            weights.final_norm,
            weights.head,
            frequencies,
            amplitude,
            checkpoint.config.rms_norm_eps,
        )

    @classmethod
    def load(cls, checkpoint: Checkpoint, quantization: str, pages: int, cpu: _core.Cpu) -> Self:
        try:
            store = _core.KvStore(
                pages, checkpoint.layers, checkpoint.kv_heads, checkpoint.head_dim
            )
            return cls(checkpoint, pack(checkpoint, quantization, cpu), store, cpu)
        except ValueError as error:
            raise SetupError(f"{checkpoint.source} does not match its config: {error}") from error

    def derive(self, quantization: str, layers: int | None) -> "NativeExecutor":
        """A drafter made from these weights, which uses this model's KV memory."""
        weights = self.weights.derive(quantization, layers)
        return NativeExecutor(self._checkpoint, weights, self._store, self._cpu)

    def forward(self, spans: Sequence[Span]) -> Array:
        return self._model.forward(spans)[:, : self._checkpoint.vocabulary]


def _rotation(checkpoint: Checkpoint) -> tuple[list[float], float]:
    """The rotary embedding's frequencies and amplitude."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, dim = checkpoint.config.rope_parameters, checkpoint.head_dim
    if rope["rope_type"] == "default":
        return (float(rope["rope_theta"]) ** (-np.arange(0, dim, 2) / dim)).tolist(), 1.0
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](checkpoint.config)
    return frequencies.tolist(), amplitude
