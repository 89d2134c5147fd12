"""The native executor: a whole forward pass per call, with the GIL released."""

from collections.abc import Collection, MutableMapping, Sequence
from itertools import accumulate
from typing import Self

from specrouter.backends.heads.states import States
from specrouter.backends.native import _core
from specrouter.backends.native.assembly import assemble, make_stores
from specrouter.backends.native.weights import Weights
from specrouter.errors import SetupError, first_line
from specrouter.memo import stamps
from specrouter.models.arrays import NEVER
from specrouter.models.executor import PAGE_SIZE, Array, Capacity, Span
from specrouter.models.parts.tensors import Reader
from specrouter.models.sources.source import Source

assert PAGE_SIZE == _core.PAGE_SIZE

# Tokenizers number tokens roughly by frequency. With this many and a text's own, a small drafter
# loses 0.4 right guesses in 100.
_FEWEST_FREQUENT = 16384
_DEAR_HEAD = 0.15  # Below this share of the weights, that would cost more than it saves.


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
        self.stores = stores
        self._model = assemble(weights, stores, layers)
        self.frequent = _frequent(weights.source)
        self.readers: list[States] = []
        self._taps: list[_core.Tap] = []

    @classmethod
    def load(
        cls,
        source: Source,
        quantization: str,
        capacity: Capacity,
        cpu: _core.Cpu,
        kv_dtype: str = "auto",
        compact: Collection[str] = (),
        loaded: MutableMapping[object, Weights] | None = None,
    ) -> Self:
        """`loaded` has the weights of other models on the same `cpu`, and gets these too."""
        weights = Weights(source, quantization, cpu, compact=compact)
        if loaded is not None:
            files = tuple(stamps(file.resolve() for file in source.files))
            key = files, source.fingerprint, quantization, frozenset(compact)
            weights = loaded.setdefault(key, weights)
        try:
            stores = make_stores(source.architecture, capacity, kv_dtype)
            return cls(weights, stores)
        except (ValueError, TypeError) as error:
            cause = first_line(error)
            raise SetupError(f"{source.name} does not match its config: {cause}") from error

    def derive(self, quantization: str, layers: int | None) -> "NativeExecutor":
        """A drafter made from these weights, which uses this model's KV memory."""
        parent = self.weights
        weights = Weights(parent.source, quantization, parent.cpu, parent)
        return NativeExecutor(weights, self.stores, layers)

    def leave_states(self, states: States) -> None:
        """From now on, with every pass."""
        shape = self.weights.source.architecture
        starts = list(accumulate((len(layer.blocks) for layer in shape.layers), initial=0))
        final = Reader(self.weights.source).gains("model.norm", shape.width).tolist()
        self.readers.append(states)
        self._taps += (_core.Tap(starts[t], final * (t == len(shape.layers))) for t in states.taps)

    def forward(self, spans: Sequence[Span]) -> Array:
        if self.readers:
            whole, end = any(states.whole for states in self.readers), 0
            logits, taps = self._model.tapped(spans, self.frequent, NEVER, self._taps, whole)
            for states in self.readers:
                states.keep(spans, taps[:, end : (end := end + states.stored.shape[1])])
        else:
            logits = self._model.forward(spans, self.frequent, NEVER)
        return logits[:, : self.weights.source.architecture.vocabulary]


def frequent_of(vocabulary: int) -> int:
    """How many of the first tokens a draft always considers."""
    return max(_FEWEST_FREQUENT, vocabulary // 4)


def _frequent(source: Source) -> int:
    size, width = source.architecture.vocabulary, source.architecture.width
    dear = size * width > _DEAR_HEAD * source.parameters
    return frequent_of(size) if dear else size
