"""The native executor: a whole forward pass per call, with the GIL released."""

from collections.abc import Sequence
from typing import Self

from specrouter.backends.native import _core
from specrouter.backends.native.assembly import assemble, make_stores
from specrouter.backends.native.weights import Weights
from specrouter.errors import SetupError, first_line
from specrouter.models.executor import PAGE_SIZE, Array, Capacity, Span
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

    def __init__(self, weights: Weights, stores: _core.Stores, layers: int | None = None) -> None:
        self.weights = weights
        self._stores = stores
        self._model = assemble(weights, stores, layers)

    @classmethod
    def load(cls, source: Source, quantization: str, capacity: Capacity, cpu: _core.Cpu) -> Self:
        try:
            stores = make_stores(source.architecture, capacity)
            return cls(Weights(source, quantization, cpu), stores)
        except (ValueError, TypeError) as error:
            cause = first_line(error)
            raise SetupError(f"{source.name} does not match its config: {cause}") from error

    def derive(self, quantization: str, layers: int | None) -> "NativeExecutor":
        """A drafter made from these weights, which uses this model's KV memory."""
        own = self.weights
        return NativeExecutor(Weights(own.source, quantization, own.cpu, own), self._stores, layers)

    def forward(self, spans: Sequence[Span]) -> Array:
        return self._model.forward(spans)[:, : self.weights.source.architecture.vocabulary]
