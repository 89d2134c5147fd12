"""What a model computes, layer by layer. Back ends and memory planning all read this."""

from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # In radians a position. Dimension i pairs with i + dim / 2.
    amplitude: float = 1.0


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0  # The positions that a row sees, or 0 for all.
    rope: Rope | None = None

    @property
    def state(self) -> int:
        """The numbers kept for each position."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class GatedMlp:
    inner: int
    activation: str


@dataclass(frozen=True)
class Layer:
    """Each part reads an RMS norm of the stream, and adds to it."""

    mixer: Attention
    feed_forward: GatedMlp | None = None


@dataclass(frozen=True)
class Architecture:
    family: str  # As transformers names it.
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    tied: bool  # Whether the head is the embedding.
    context: int  # The longest sequence in which each position is computed one way,
    context_cause: str = ""  # and why, if that is less than the model claims.
    norm_epsilon: float = 0.0
    # What this leaves out, if anything. Then it gives only shapes, and transformers runs the model.
    gap: str = ""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""

        def layer(mixer: Any, feed_forward: Any) -> Layer:
            rope = mixer["rope"]
            rope = rope and Rope(tuple(rope["frequencies"]), rope["amplitude"])
            return Layer(
                Attention(**mixer | {"rope": rope}), feed_forward and GatedMlp(**feed_forward)
            )

        return replace(cls(**fields), layers=tuple(layer(**each) for each in fields["layers"]))
