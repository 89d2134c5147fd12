"""Where one model runs, and the memory that it takes there."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specrouter.models.architecture import Attention
from specrouter.models.pool_file import ModelSpec
from specrouter.models.sources.source import BLOCKS, FLOATS, Source

QUANTISED_BYTES = {"int8": 34 / 32, "int6": 26 / 32, "int4": 18 / 32}  # Per weight, with scales.


@dataclass(frozen=True)
class Placement:
    spec: ModelSpec  # With its back end, dtype and quantisation decided.
    source: Source
    shares: Mapping[str, float] = field(default_factory=dict)  # Of the model, by device.

    @property
    def device(self) -> str:
        return ",".join(self.shares)

    @property
    def layers(self) -> int:
        return self.spec.layers or len(self.source.architecture.layers)

    @property
    def mixers(self) -> list[Attention]:
        return [layer.mixer for layer in self.source.architecture.layers[: self.layers]]

    @property
    def parameters(self) -> float:
        """Those that a pass multiplies by."""
        body = self.source.parameters - self._embedding * (
            1 if self.source.architecture.tied else 2
        )
        return self._embedding + body * self._depth

    @property
    def read_bytes(self) -> float:
        """The weights that a pass reads."""
        if self.source.quantised:
            return self.source.stored_bytes
        each = QUANTISED_BYTES.get(self.spec.quantization, self._weight_bytes)
        if self.spec.backend == "native" or self.spec.quantization == "none":
            return self.parameters * each
        # torchao has wider scales, and leaves the head and any experts whole.
        whole = self._embedding + self.source.expert_parameters * self._depth
        return (self.parameters - whole) * (each + 2 / 32) + whole * self._item_bytes

    @property
    def held_bytes(self) -> float:
        """The memory that loading the model takes."""
        quantised, c = self.spec.quantization != "none", self.source
        if self.spec.from_target and self.spec.backend == "native":
            return self.read_bytes if quantised else 0
        own_embedding = (
            not c.architecture.tied or (quantised and self.spec.backend == "native")
        ) and not c.quantised
        return self.read_bytes + own_embedding * self._embedding * self._weight_bytes

    @property
    def kv_bytes(self) -> int:
        """Keys and values for one position."""
        item = 2 if self.spec.backend == "native" else self._item_bytes
        return item * sum(mixer.state for mixer in self.mixers)

    @property
    def fingerprint(self) -> str:
        return f"{self.source.fingerprint} {self.spec.quantization} {self.layers} layers"

    def __str__(self) -> str:
        spec = self.spec
        precision = spec.dtype if spec.quantization == "none" else spec.quantization
        if spec.quantization == "none" and self.source.in_blocks:
            types = self.source.types
            kept = spec.backend == "native"
            precision = " and ".join(
                dtype if kept and dtype in BLOCKS | FLOATS else f"{dtype} widened"
                for dtype in types
            )
        return f"{spec.backend} on {self.device}, {precision}, {self.read_bytes / 1e9:.2f} GB"

    @property
    def _item_bytes(self) -> int:
        return 4 if self.spec.dtype == "float32" else 2

    @property
    def _weight_bytes(self) -> float:
        if self.spec.backend == "native":
            return self.source.packed_bytes / self.source.parameters
        return self._item_bytes

    @property
    def _embedding(self) -> int:
        return self.source.architecture.vocabulary * self.source.architecture.width

    @property
    def _depth(self) -> float:
        return self.layers / len(self.source.architecture.layers)
