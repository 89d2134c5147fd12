"""The native executor: a whole forward pass per call, with the GIL released."""

from collections.abc import Sequence
from typing import Self

from specrouter.backends.native import _core
from specrouter.backends.native.weights import Weights, pack
from specrouter.errors import SetupError
from specrouter.models.executor import PAGE_SIZE, Array, Span
from specrouter.models.sources.source import Source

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
    promise = "bitwise"

    def __init__(
        self, source: Source, weights: Weights, store: _core.KvStore, cpu: _core.Cpu
    ) -> None:
        self.weights = weights
        self._source = source
        self._store = store
        self._cpu = cpu
        rope = source.architecture.layers[0].mixer.rope
        assert rope
        self._model = _core.Model(
            cpu,
            store,
            weights.embedding,
            weights.layers,
            weights.final_norm,
            weights.head,
            list(rope.frequencies),
            rope.amplitude,
            source.architecture.norm_epsilon,
        )

    @classmethod
    def load(cls, source: Source, quantization: str, pages: int, cpu: _core.Cpu) -> Self:
        layers = source.architecture.layers
        mixer = layers[0].mixer
        try:
            store = _core.KvStore(pages, len(layers), mixer.kv_heads, mixer.head_dim)
            return cls(source, pack(source, quantization, cpu), store, cpu)
        except ValueError as error:
            raise SetupError(f"{source.name} does not match its config: {error}") from error

    def derive(self, quantization: str, layers: int | None) -> "NativeExecutor":
        """A drafter made from these weights, which uses this model's KV memory."""
        weights = self.weights.derive(quantization, layers)
        return NativeExecutor(self._source, weights, self._store, self._cpu)

    def forward(self, spans: Sequence[Span]) -> Array:
        return self._model.forward(spans)[:, : self._source.architecture.vocabulary]
