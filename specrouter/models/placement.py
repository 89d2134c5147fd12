"""Where one model runs, and the memory that it takes there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.heads.head import EMBEDDING, Head
from specrouter.models.local_limits import LocalLimits
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.part import Mixer, RecurrentState
from specrouter.models.pool_file import ModelSpec
from specrouter.models.sources.source import FLOATS, Source

KV_DTYPES = ("auto", "int8")
QUANTISED_BYTES = {"int8": 34 / 32, "int6": 26 / 32, "int4": 18 / 32}  # Per weight, with scales.


@dataclass(frozen=True)
class Placement:
    spec: ModelSpec  # With its back end, dtype and quantisation decided.
    source: Source
    shares: Mapping[str, float] = field(default_factory=dict)  # Of the model, by device.
    widened: bool = False  # Whether transformers widens a checkpoint that is quantised.
    kv_dtype: str = "auto"  # One of KV_DTYPES.
    # The types of weights that its back end keeps, each with the bits that a weight then takes.
    packed_bits: Mapping[str, float] = field(default_factory=dict)
    compact: frozenset[str] = frozenset()  # Tensors that stay in the file's blocks, to save memory.

    @property
    def device(self) -> str:
        return ",".join(self.shares)

    @property
    def layers(self) -> int:
        return self.spec.layers or len(self.source.architecture.layers)

    @property
    def mixers(self) -> list[Mixer]:
        return [m for index, m in self.source.architecture.mixers.items() if index < self.layers]

    @property
    def recurrent(self) -> list[RecurrentState]:
        return [mixer.state for mixer in self.mixers if mixer.state]

    @property
    def unbounded(self) -> list[Attention]:
        """The layers that attend to every position."""
        return [m for m in self.mixers if isinstance(m, Attention) and not m.is_local]

    @property
    def limits(self) -> LocalLimits | None:
        """For one request."""
        window = max((mixer.window for mixer in self.mixers), default=0)
        return LocalLimits(window) if window or self.recurrent else None

    @property
    def parameters(self) -> float:
        """Those that one row multiplies by."""
        idle = self.source.expert_parameters * (1 - self.source.architecture.expert_share)
        return self._multiplied - idle * self._depth

    @property
    def read_bytes(self) -> float:
        """The weights that a pass of one row reads."""
        return self._bytes(self.parameters)

    @property
    def held_bytes(self) -> float:
        """The memory that loading the model takes."""
        quantised, ours = self.spec.quantization != "none", self.spec.backend != "torch"
        if self.spec.from_target and ours:
            return self._bytes(self._multiplied) if quantised else 0
        separate_embedding = not self.source.architecture.tied or (quantised and ours)
        tables = separate_embedding * self._embedding + self.source.table_parameters
        return self._bytes(self._multiplied) + tables * self._weight_bytes

    @property
    def kv_bytes(self) -> int:
        """Keys and values for one position, in the layers that keep them all."""
        return sum(map(self._kept_bytes, self.unbounded))

    def memory_bytes(self, capacity: Capacity) -> int:
        local = sum(self._kept_bytes(mixer) for mixer in self.mixers if mixer.is_local)
        states = capacity.states * sum(state.bytes for state in self.recurrent)
        return PAGE_SIZE * (capacity.pages * self.kv_bytes + capacity.local * local) + states

    @property
    def fingerprint(self) -> str:
        """A GGUF drafter is rounded further only where its agreement stays the same."""
        as_stored = self.source.in_blocks and not self.spec.from_target
        quantization = "none" if as_stored else self.spec.quantization
        return f"{self.source.fingerprint} {quantization} {self.layers} layers"

    def __str__(self) -> str:
        spec = self.spec
        precision = spec.dtype if spec.quantization == "none" else spec.quantization
        if self.source.quantised:
            precision = self.source.quantised + f" widened to {spec.dtype}" * self.widened
        elif spec.quantization == "none" and self.source.in_blocks:
            types = self.source.types
            kept = spec.backend != "torch"
            precision = " and ".join(
                dtype if kept and dtype in {*self.packed_bits, *FLOATS} else f"{dtype} widened"
                for dtype in types
            )
        if self.kv_dtype != "auto":
            precision += f", {self.kv_dtype} KV"
        return f"{spec.backend} on {self.device}, {precision}, {self.read_bytes / 1e9:.2f} GB"

    def _bytes(self, parameters: float) -> float:
        each = QUANTISED_BYTES.get(self.spec.quantization, self._weight_bytes)
        if self.spec.backend != "torch" or self.spec.quantization == "none":
            return parameters * each
        # torchao has wider scales, and leaves the head and any experts whole.
        small = self._multiplied - self._embedding - self.source.expert_parameters * self._depth
        return small * (each + 2 / 32) + (parameters - small) * self._item_bytes

    @property
    def _multiplied(self) -> float:
        """The parameters that some row may multiply by."""
        tables = self._embedding * (1 if self.source.architecture.tied else 2)
        body = self.source.parameters - tables - self.source.table_parameters
        return self._embedding + body * self._depth

    def _kept_bytes(self, mixer: Mixer) -> int:
        """For one position. A native key or value has a float32 scale."""
        if self.spec.backend != "native":
            return self._item_bytes * mixer.kept
        if isinstance(mixer, Attention):
            return (1 if self.kv_dtype == "int8" else 2) * mixer.kept + 2 * 4 * mixer.kept_heads
        return 2 * mixer.kept

    @property
    def _item_bytes(self) -> int:
        return 4 if self.spec.dtype == "float32" else 2

    @cached_property
    def _weight_bytes(self) -> float:
        if self.spec.backend != "torch":
            widened = 32 if self.spec.backend == "native" else 8 * self._item_bytes
            sizes = (
                math.prod(t.shape)
                * (t.bits if name in self.compact else self.packed_bits.get(t.dtype, widened))
                for name, t in self.source.tensors.items()
            )
            return sum(sizes) / 8 / self.source.parameters
        if self.source.quantised and not self.widened:
            return self.source.stored_bytes / self.source.parameters
        return self._item_bytes

    @property
    def _embedding(self) -> int:
        return self.source.architecture.vocabulary * self.source.architecture.width

    @property
    def _depth(self) -> float:
        return self.layers / len(self.source.architecture.layers)


@dataclass(frozen=True)
class HeadPlacement(Placement):
    """A head lies where its target does. Each of the target's pages holds states for it too."""

    source: Head

    @property
    def limits(self) -> None:
        return None

    @property
    def parameters(self) -> float:
        return super().parameters * self.source.share_read

    @property
    def held_bytes(self) -> float:
        table = self._embedding * self.source.has(EMBEDDING)
        return self._bytes(self._multiplied) + table * self._weight_bytes

    def memory_bytes(self, capacity: Capacity) -> int:
        kept = sum(map(self._kept_bytes, self.mixers))  # Even under a window, for every position.
        return PAGE_SIZE * capacity.pages * (kept + 2 * self.source.state_width)

    @property
    def _multiplied(self) -> float:
        return self.source.multiplied

    @property
    def _depth(self) -> float:
        return 1.0


def whole_copies(placements: Sequence[Placement]) -> list[Placement]:
    """The drafters that are made from all of the target's layers, and then the target."""
    *drafters, target = placements
    return [*(p for p in drafters if p.spec.from_target and p.layers == target.layers), target]
