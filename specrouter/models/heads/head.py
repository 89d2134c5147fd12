"""What all heads have in common.

A head's row at position p takes token p and the state of position p − 1, and gives logits for
token p + 1, as any model's row does. Where the target has not yet been, the state is the head's
own guess, from its row before.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from specrouter.errors import SetupError
from specrouter.models.architecture import Architecture, Block
from specrouter.models.arrays import beside, namespace
from specrouter.models.executor import Array, Span
from specrouter.models.families.known import describe
from specrouter.models.lowering import layer_of
from specrouter.models.parts.attention import Attention
from specrouter.models.parts.part import Part
from specrouter.models.parts.tensors import Tensors
from specrouter.models.sources import hub
from specrouter.models.sources.safetensors import Safetensors, weight_files
from specrouter.models.sources.source import FLOATS, Source

if TYPE_CHECKING:
    from specrouter.models.sources.gguf.head import GgufHead

Origin: TypeAlias = "Path | GgufHead"  # A checkpoint's folder, or a GGUF file.
EMBEDDING, OUTPUT = "model.embed_tokens", "lm_head"  # A head that lacks one has the target's.
# How far the tokens that it lacks lie below its least likely: never drawn, at a finite divergence.
_BELOW = 30


class Rows(NamedTuple):
    """Those of one pass."""

    spans: list[Span]
    tokens: list[int]
    depths: list[int]  # How many guesses lie between each one and a true state.
    wanted: list[int]  # Indices.


class Pieces(Protocol):
    """The arithmetic that a back end lends a head. Rows come and go in float32."""

    scratch_pages: range  # Of its KV. They are no request's.

    def tensor(self, name: str) -> Array: ...

    def embed(self, tokens: list[int]) -> Array:
        """Times the target's embedding scale."""

    def multiply(self, module: str, rows: Array) -> Array: ...

    def score(self, module: str, rows: Array, texts: Sequence[Sequence[int]]) -> Array:
        """A product whose outputs are the target's tokens. Each row's text is as in `Span`."""

    def part(self, layer: int, part: Part, rows: Array, spans: Sequence[Span]) -> Array:
        """Attention gives only the wanted rows."""


class Head(Safetensors):
    """Its architecture has its own layers and width, and the target's vocabulary and context."""

    # The target's states that it reads, side by side: each as it enters this layer or, after the
    # last, under the final norm.
    taps: tuple[int, ...]
    depth = 1 << 30  # The most tokens that it can propose from one true state.
    earliest = 0  # Its attention sees no position before this one,
    lead = 0  # and rotates each row as if it lay this much further on.
    sees_ahead = False  # Whether a row attends to the later rows of its span too.
    scratch_pages = 0  # How many it needs.

    def __init__(self, name: str, origin: Origin, target: Source) -> None:
        self.name = name
        self._origin = origin
        self._stored: Source | None = None  # What reads its tensors, if they are in no folder.
        self._tokens: Array | None = None  # The target's id for each output, if it has only some.
        self.target = target
        self.taps = (len(target.architecture.layers),)
        self.guess_width = target.architecture.width

    @property
    def has_kv(self) -> bool:
        """With KV of its own, it needs the state of every position, and else only the last."""
        return any(mixer.kept for mixer in self.architecture.mixers.values())

    @property
    def state_width(self) -> int:
        return len(self.taps) * self.target.architecture.width

    @property
    def multiplied(self) -> int:
        """The parameters that some row may multiply by."""
        shape = self.target.architecture
        borrowed = shape.vocabulary * shape.width * (not self.has(OUTPUT))
        return self.parameters - self._count(EMBEDDING) + borrowed

    @property
    def share_read(self) -> float:
        """The share of those that one row reads, any experts aside."""
        return 1.0

    def enter(self, pieces: Pieces, states: Array) -> Array:
        """The target's states, in the form of its own guesses."""
        return states

    @abstractmethod
    def run(self, pieces: Pieces, rows: Rows, states: Array) -> tuple[Array, Array]:
        """For each wanted row: what `score` takes, and its guess at the state there."""

    def score(
        self, pieces: Pieces, hidden: Array, depths: list[int], texts: Sequence[Sequence[int]]
    ) -> Array:
        if self._tokens is None:
            return pieces.score(OUTPUT, hidden, texts)
        return self._widened(pieces.multiply(OUTPUT, hidden), self._tokens)

    def lowered_parts(self) -> Iterator[tuple[int, Part, Tensors]]:
        """Each with its layer. Look them up by identity: a hash takes in all of a rope's angles."""
        for index, layer in enumerate(self.architecture.layers):
            yield from ((index, part, part.tensors(layer_of(self, index))) for part in layer.parts)

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors

    def rows(self, name: str, types: Container[str]) -> NDArray[np.uint8]:
        return self._stored.rows(name, types) if self._stored else super().rows(name, types)

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return self._stored.floats(name, rows) if self._stored else super().floats(name, rows)

    def _read_from(self, stored: Source) -> None:
        self._stored, self.tensors, self.in_blocks = stored, stored.tensors, stored.in_blocks
        self.fingerprint = stored.fingerprint
        self._refuse_quantised()

    def _open(self, rename: Callable[[str], str], files: Collection[Path] = ()) -> None:
        """Lists its tensors. `rename` gives "" for those that it does not use."""
        if not isinstance(self._origin, Path):
            self._origin.list_tensors(self.architecture, rename)
            self._read_from(self._origin)
            return
        self.folder = self._origin

        def names(stored: Collection[str]) -> dict[str, str]:
            return {renamed: name for name in stored if (renamed := rename(name))}

        for path in (files := files or weight_files(self.folder)):
            if not path.is_file():
                hub.fetch_file(self.name, path, self.folder)
        self.tensors = self._list_tensors(files, names)
        self._refuse_quantised()

    def _read_vocabulary(self) -> None:
        if "d2t" in self.tensors:  # How far each of its tokens lies from the target's id for it.
            offsets = self.floats("d2t").astype(np.int64)
            self._tokens = offsets + np.arange(len(offsets))

    def _refuse_quantised(self) -> None:
        if not self.in_blocks and (others := set(self.types) - FLOATS.keys()):
            raise SetupError(
                f"{self.name} has {min(others)} weights; a head's must be 16 or 32 bits"
            )

    def _require(self, what: str, needed: object, targets: object) -> None:
        if needed != targets:
            raise SetupError(
                f"{self.name} does not fit {self.target.name}: it is for a model whose {what} is "
                f"{needed}, not {targets}; choose a head that was made for the target"
            )

    def _norm(self, pieces: Pieces, module: str, rows: Array) -> Array:
        shape, gains = self.architecture, pieces.tensor(f"{module}.weight")
        squares = (rows * rows).sum(-1)[..., None] / rows.shape[-1]
        return rows * (squares + shape.norm_epsilon) ** -0.5 * (gains + shape.norm_offset)

    def _layer(self, pieces: Pieces, index: int, rows: Rows, stream: Array) -> Array:
        """Gives the wanted rows."""
        layer = self.architecture.layers[index]
        for block in layer.blocks:
            added = self._block(pieces, index, block, rows, stream)
            attends = isinstance(block.branches[0].part, Attention)
            stream = (stream[rows.wanted] if attends else stream) + added
        return (
            stream * pieces.tensor(f"model.layers.{index}.{layer.carry}") if layer.carry else stream
        )

    def _block(self, pieces: Pieces, index: int, block: Block, rows: Rows, stream: Array) -> Array:
        def norm(name: str, values: Array) -> Array:
            return self._norm(pieces, f"model.layers.{index}.{name}", values) if name else values

        results = (
            norm(each.after, pieces.part(index, each.part, norm(each.before, stream), rows.spans))
            for each in block.branches
        )
        return norm(block.after, sum(results))

    def _widened(self, logits: Array, tokens: Array) -> Array:
        """From the logits of these tokens alone: the same for all rows, or each row's own."""
        xp, shape = namespace(logits), (len(logits), self.architecture.vocabulary)
        whole = xp.empty(shape, dtype=logits.dtype, device=logits.device)
        for row in range(len(logits)):
            whole[row] = logits[row].min() - _BELOW
            whole[row][beside(tokens[row] if tokens.ndim > 1 else tokens, logits)] = logits[row]
        return whole


def side_by_side(*parts: Array) -> Array:
    return namespace(parts[0]).concatenate(parts, axis=1)


def plain_name(stored: str) -> str:
    """Of a tensor, as in a Llama model, or "" for one that serves only in training."""
    name = stored.removeprefix("model.")
    if name.startswith(("layers.", "embed_tokens.")):
        return f"model.{name}"
    return "" if name.startswith(("t2d", "verifier_")) else name


def plain_layers(name: str, settings: dict[str, Any]) -> Architecture:
    """Of a head whose layers are Llama's. Many configs have a window that no layer uses."""
    from transformers import AutoConfig

    kinds = settings.get("layer_types") or ["sliding_attention"] * bool(
        settings.get("use_sliding_window")
    )
    windows = {} if "sliding_attention" in kinds else {"layer_types": None, "sliding_window": None}
    plain: dict[str, Any] = settings | windows | {"model_type": "llama"}
    # Of a rope for each kind of layer, `speculators` trains all the layers with this one.
    if rope := (settings.get("rope_parameters") or {}).get("sliding_attention"):
        plain["rope_parameters"] = rope
    return describe(name, AutoConfig.for_model(**plain))
