"""What a model computes, layer by layer. Back ends and memory planning all read this."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any


@dataclass(frozen=True)
class Rope:
    # In radians a position. Dimension i pairs with i + len(frequencies), and any others stay.
    frequencies: tuple[float, ...]
    amplitude: float = 1.0


@dataclass(frozen=True)
class Attention:
    """Its biases, and the norms of its queries and keys, are there if their tensors are."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int = 0  # The positions that a row sees, or 0 for all.
    rope: Rope | None = None
    reads: int | None = None  # The layer whose keys and values it uses, if it has none of its own.
    keys_are_values: bool = False  # Before their norms and their rotation.
    normalised_values: bool = False
    gated: bool = False  # Each query brings a sigmoid's input, which scales its head's result.
    growth: float = 0.0  # Queries are multiplied by 1 + growth × log(1 + position // period).
    period: int = 0

    @property
    def kept(self) -> int:
        """The numbers kept for each position."""
        return self.kv_heads * (self.head_dim + self.value_dim) * (self.reads is None)

    @property
    def is_near(self) -> bool:
        """Whether it needs only the latest positions."""
        return self.window > 0


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta rule behind a short convolution. Its state is a matrix for each head."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    # Whether the stored output matrix takes each key head's first value head, then each second...
    tiled: bool = False

    is_near = True

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def kept(self) -> int:
        """The numbers kept for each position that the state has yet to take in, with padding."""
        return -(-(self.channels + 2 * self.heads) // 16) * 16

    @property
    def state_bytes(self) -> int:
        """Its matrices in float32, and the convolution's last inputs in 16 bits."""
        return 4 * self.heads * self.key_dim * self.value_dim + 2 * (self.taps - 1) * self.kept


@dataclass(frozen=True)
class GatedMlp:
    module: str  # Within its layer, as are all names here.
    inner: int
    activation: str
    gate: str = ""  # A matrix with one output, which scales the result through a sigmoid.


@dataclass(frozen=True)
class Experts:
    each: GatedMlp  # Expert e is `each.module`.e.
    router: str
    count: int
    chosen: int
    normalised: bool = True  # Whether the chosen ones' shares add up to one.
    router_norm: str = ""  # Its own gains, over √width, in place of its branch's norm.
    scales: str = ""  # A factor for each expert.


@dataclass(frozen=True)
class LayerInput:
    """Gates, by the stream, an embedding that the token has for this layer alone."""

    width: int
    activation: str


@dataclass(frozen=True)
class Branch:
    """A part, with the names of any RMS norms of its input and of its result."""

    before: str
    part: Attention | DeltaNet | GatedMlp | Experts | LayerInput
    after: str = ""


@dataclass(frozen=True)
class Block:
    """Adds the sum of its branches to the stream."""

    branches: tuple[Branch, ...]
    after: str = ""  # A norm of that sum.


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]  # The first has the mixer alone.
    carry: str = ""  # One number, by which the layer's result is multiplied.

    @property
    def mixer(self) -> Attention | DeltaNet:
        part = self.blocks[0].branches[0].part
        assert isinstance(part, Attention | DeltaNet)
        return part

    @property
    def parts(self) -> list[Any]:
        return [branch.part for block in self.blocks for branch in block.branches]


@dataclass(frozen=True)
class Architecture:
    family: str  # As transformers names it.
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    tied: bool  # Whether the head is the embedding.
    context: int  # The longest sequence in which each position is computed one way,
    context_cause: str = ""  # and why, if that is less than the model claims.
    expert_share: float = 1.0  # Of any experts' weights, those that one row reads.
    norm_epsilon: float = 0.0
    norm_offset: float = 0.0  # Added to the stored gains of all norms but a delta net's.
    embedding_scale: float = 1.0
    block_scale: float = 1.0  # Of what each block adds to the stream.
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # Logits become cap × tanh(logit / cap), unless this is 0.
    # What this leaves out, if anything. Then it gives only shapes, and transformers runs the model.
    gap: str = ""


def to_json(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: [to_json(getattr(value, f.name)) for f in fields(value)]}
    return list(map(to_json, value)) if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        [(kind, own)] = value.items()
        return globals()[kind](*from_json(own))
    return tuple(map(from_json, value)) if isinstance(value, list) else value
