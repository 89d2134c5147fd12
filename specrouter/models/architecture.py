"""What a model computes, layer by layer. Back ends and memory planning all read this."""

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

from specrouter.models.parts.attention import Attention, Rope
from specrouter.models.parts.feed_forward import Experts as Experts
from specrouter.models.parts.part import Mixer, Part


@dataclass(frozen=True)
class ResidualBranch:
    """A part, with the names of any RMS norms of its input and of its result."""

    before: str
    part: Part
    after: str = ""


@dataclass(frozen=True)
class Block:
    """Adds the sum of its branches to the stream."""

    branches: tuple[ResidualBranch, ...]
    after: str = ""  # A norm of that sum.


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]  # Any mixer has one to itself.
    carry: str = ""  # One number, by which the layer's result is multiplied.

    @property
    def mixer(self) -> Mixer:
        """For a layer that has one. None has two: it has one place in a KV page."""
        [mixer] = (part for part in self.parts if isinstance(part, Mixer))
        return mixer

    @property
    def parts(self) -> list[Part]:
        return [branch.part for block in self.blocks for branch in block.branches]

    def with_mixer(self, mixer: Mixer) -> "Layer":
        """In place of the one that it starts with."""
        first, *others = self.blocks
        block = replace(first, branches=(replace(first.branches[0], part=mixer),))
        return replace(self, blocks=(block, *others))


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

    @cached_property
    def parts(self) -> list[Part]:
        """Each once, however many layers have it."""
        return list(dict.fromkeys(part for layer in self.layers for part in layer.parts))

    @cached_property
    def mixers(self) -> dict[int, Mixer]:
        """By the index of each layer that has one."""
        layers = enumerate(self.layers)
        return {i: one.mixer for i, one in layers if any(isinstance(p, Mixer) for p in one.parts)}

    @cached_property
    def ropes(self) -> list[Rope]:
        return list(
            dict.fromkeys(p.rope for p in self.parts if isinstance(p, Attention) and p.rope)
        )


def to_json(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: [to_json(getattr(value, f.name)) for f in fields(value)]}
    return list(map(to_json, value)) if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        [(kind, values)] = value.items()
        return (Part.kinds.get(kind) or globals()[kind])(*from_json(values))
    return tuple(map(from_json, value)) if isinstance(value, list) else value
