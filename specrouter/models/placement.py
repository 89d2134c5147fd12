"""Where one model runs, and the memory that it takes there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from specrouter.models.architecture import Attention, DeltaNet
from specrouter.models.bound import Bound
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.heads.head import EMBEDDING, Head
from specrouter.models.pool_file import ModelSpec
from specrouter.models.sources.source import BLOCKS, FLOATS, Source

QUANTISED_BYTES = {"int8": 34 / 32, "int6": 26 / 32, "int4": 18 / 32}  # Per weight, with scales.
# On Triton a level has at least four bits, and each group's step and minimum have sixteen.
TRITON_BITS = BLOCKS | {"Q2_K": 6, "Q3_K": 5, "Q4_K": 5, "Q5_K": 6, "Q6_K": 7}
TRITON_BITS |= dict.fromkeys(("IQ4_NL", "IQ4_XS"), 8.5)


@dataclass(frozen=True)
class Placement:
    spec: ModelSpec  # With its back end, dtype and quantisation decided.
    source: Source
    shares: Mapping[str, float] = field(default_factory=dict)  # Of the model, by device.
    widened: bool = False  # Whether transformers widens a checkpoint that is quantised.

    @property
    def device(self) -> str:
        return ",".join(self.shares)

    @property
    def layers(self) -> int:
        return self.spec.layers or len(self.source.architecture.layers)

    @property
    def mixers(self) -> list[Attention | DeltaNet]:
        return [layer.mixer for layer in self.source.architecture.layers[: self.layers]]

    @property
    def recurrent(self) -> list[DeltaNet]:
        return [mixer for mixer in self.mixers if isinstance(mixer, DeltaNet)]

    @property
    def unbounded(self) -> list[Attention]:
        """The layers that attend to every position."""
        return [m for m in self.mixers if isinstance(m, Attention) and not m.is_near]

    @property
    def bound(self) -> Bound | None:
        """For one request."""
        window = max(getattr(mixer, "window", 0) for mixer in self.mixers)
        return Bound(window) if window or self.recurrent else None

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
        own_embedding = not self.source.architecture.tied or (quantised and ours)
        tables = own_embedding * self._embedding + self.source.table_parameters
        return self._bytes(self._multiplied) + tables * self._weight_bytes

    @property
    def kv_bytes(self) -> int:
        """Keys and values for one position, in the layers that keep them all."""
        return self._kv_item * sum(mixer.kept for mixer in self.unbounded)

    def memory_bytes(self, capacity: Capacity) -> int:
        near = self._kv_item * sum(m.kept for m in self.mixers if m.is_near)
        states = capacity.states * sum(mixer.state_bytes for mixer in self.recurrent)
        return PAGE_SIZE * (capacity.pages * self.kv_bytes + capacity.near * near) + states

    @property
    def fingerprint(self) -> str:
        return f"{self.source.fingerprint} {self.spec.quantization} {self.layers} layers"

    def __str__(self) -> str:
        spec = self.spec
        precision = spec.dtype if spec.quantization == "none" else spec.quantization
        if self.source.quantised:
            precision = self.source.quantised + f" widened to {spec.dtype}" * self.widened
        elif spec.quantization == "none" and self.source.in_blocks:
            types = self.source.types
            kept = spec.backend != "torch"
            precision = " and ".join(
                dtype if kept and dtype in BLOCKS | FLOATS else f"{dtype} widened"
                for dtype in types
            )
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

    @property
    def _kv_item(self) -> int:
        return 2 if self.spec.backend == "native" else self._item_bytes

    @property
    def _item_bytes(self) -> int:
        return 4 if self.spec.dtype == "float32" else 2

    @cached_property
    def _weight_bytes(self) -> float:
        if self.spec.backend == "triton":
            tensors, whole = self.source.tensors.values(), 8 * self._item_bytes
            sizes = (math.prod(t.shape) * TRITON_BITS.get(t.dtype, whole) for t in tensors)
            return sum(sizes) / 8 / self.source.parameters
        if self.spec.backend == "native":
            return self.source.packed_bytes / self.source.parameters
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
    def bound(self) -> None:
        return None

    @property
    def parameters(self) -> float:
        return super().parameters * self.source.share_read

    @property
    def held_bytes(self) -> float:
        table = self._embedding * self.source.has(EMBEDDING)
        return self._bytes(self._multiplied) + table * self._weight_bytes

    def memory_bytes(self, capacity: Capacity) -> int:
        return PAGE_SIZE * capacity.pages * (self.kv_bytes + 2 * self.source.state_width)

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
