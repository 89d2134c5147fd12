"""One forward pass, as the kernels that it launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from specrouter.backends.batch import Batch, Terms
from specrouter.backends.triton.kernels import product
from specrouter.backends.triton.kernels.attention import attend
from specrouter.backends.triton.kernels.delta_net import Net, recur
from specrouter.backends.triton.kernels.experts import route
from specrouter.backends.triton.kernels.heads import Heads, write_heads
from specrouter.backends.triton.kernels.product import PLAIN, Ending, Routing
from specrouter.backends.triton.kernels.stream import Joint, join
from specrouter.backends.triton.launch import Scratch
from specrouter.backends.triton.matrix import Matrix, Stack
from specrouter.models.architecture import Experts

_MOST_NORMS = 3  # Of one block's input: an MLP's, the experts' beside it, and their router's.


@dataclass
class Pass:
    far: Batch
    near: Batch
    scratch: Scratch
    tile: int
    normed: Sequence[torch.Tensor]  # The stream, under each norm of the current block.
    layer_inputs: torch.Tensor | None = None

    def multiply(
        self, role: str, stack: Stack, inputs: torch.Tensor, ending: Ending = PLAIN
    ) -> torch.Tensor:
        out = self.scratch(role, *product.split_shape(stack, inputs))
        product.multiply(out, stack, inputs, self.tile, ending=ending)
        return out

    def rounded(self, role: str, *shape: int) -> torch.Tensor:
        """Memory in the model's own dtype, as a product's inputs are."""
        return self.scratch(role, *shape, dtype=self.normed[0].dtype)


class Part(Protocol):
    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        """[split][row][width], in the scratch memory of this role."""


class AttentionPart(NamedTuple):
    inputs: Stack
    output: Stack
    heads: Heads
    stored: torch.Tensor

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        shape = self.heads.shape
        batch = current.near if shape.is_near else current.far
        projected = current.multiply("projected", self.inputs, inputs)
        queries = current.rounded("queries", len(inputs), shape.heads, shape.head_dim)
        write_heads(queries, self.stored, projected, self.heads, batch)
        terms, gates = Terms(shape.scale, shape.window), projected if shape.gated else None
        mixed = attend(current.scratch, queries, self.stored, batch, terms, gates)
        return current.multiply(role, self.output, mixed)


class DeltaNetPart(NamedTuple):
    inputs: Stack
    output: Stack
    net: Net

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        projected = current.multiply("projected", self.inputs, inputs)
        mixed = recur(current.scratch, projected, self.net, current.near)
        return current.multiply(role, self.output, mixed)


class MlpPart(NamedTuple):
    inputs: Stack  # The gates' and the ups', as one matrix unless their types differ.
    output: Stack
    activation: str
    shared: Matrix | None = None  # Its one output scales the result, through a sigmoid.
    column: int | None = None  # Where the layers' own inputs hold the ups, if they do.

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        odds = None
        if self.shared:
            odds = current.scratch("odds", len(inputs), 1)
            product.multiply(odds, [self.shared], inputs, current.tile)
        return current.multiply(role, self.output, self.inner(current, inputs), Ending(odds=odds))

    def inner(
        self, current: Pass, inputs: torch.Tensor, routing: Routing | None = None
    ) -> torch.Tensor:
        shape = len(routing.experts if routing else inputs), self.output[0].width
        ups = None if self.column is None else current.layer_inputs
        if apart := self.inputs[1:]:
            product.multiply(
                ups := current.scratch("ups", *shape), apart, inputs, current.tile, routing
            )
        out, ending = (
            current.rounded("inner", *shape),
            Ending(self.activation, ups, self.column or 0),
        )
        product.multiply(out, self.inputs[:1], inputs, current.tile, routing, ending)
        return out


class ExpertsPart(NamedTuple):
    shape: Experts
    router: Matrix
    norm: int  # Which of the block's is the router's.
    scales: torch.Tensor
    each: MlpPart

    def run(self, current: Pass, inputs: torch.Tensor, role: str) -> torch.Tensor:
        """A row's choices are the splits of its result, so the likeliest is added first."""
        scores = current.multiply("scores", [self.router], current.normed[self.norm])
        routing = route(current.scratch, scores, self.shape, self.scales, current.far, current.tile)
        inner = self.each.inner(current, inputs, routing._replace(shares=None))
        out = current.scratch(f"{role}'s choices", len(inner), inputs.shape[1])
        product.multiply(out, self.each.output, inner, current.tile, routing)
        return out.view(self.shape.chosen, *inputs.shape)


class Block(NamedTuple):
    gains: torch.Tensor | None  # [norm][width], of its input.
    branches: list[tuple[int, Part]]  # Each with the norm that it reads.
    joint: Joint


class LayerInputs(NamedTuple):
    """A token's own embedding for each layer joins a projection of its common one."""

    table: Matrix
    projection: Stack
    joint: Joint
    width: int  # Of one layer's.


@dataclass
class Model:
    dtype: torch.dtype
    epsilon: float
    embedding: Matrix
    embedding_scale: float
    layer_inputs: LayerInputs | None
    layers: list[list[Block]]
    gains: torch.Tensor
    head: Stack
    cap: float
    tiles: Sequence[int] = product.TILES

    def hidden(self, batches: Sequence[Batch]) -> torch.Tensor:
        """The head's inputs, for the wanted rows."""
        batch, width, scratch = batches[0], self.embedding.width, Scratch(self.gains.device)
        rows = batch.shape.rows
        normed = scratch("normed", _MOST_NORMS, rows, width, dtype=self.dtype).unbind()
        current = Pass(batch, batches[-1], scratch, product.tile_for(rows, self.tiles), normed)
        stream, joint = scratch("stream", rows, width), Joint(self.epsilon)
        product.look_up(stream, self.embedding, batch.tokens, self.embedding_scale)
        if self.layer_inputs:
            join(stream, [], joint, None, normed[0])
            current.layer_inputs = self._own_inputs(current, self.layer_inputs)

        results: list[torch.Tensor] = []
        for block in (block for layer in self.layers for block in layer):
            join(stream, results, joint, block.gains, normed[0])
            results = [
                part.run(current, normed[norm], f"branch {index}")
                for index, (norm, part) in enumerate(block.branches)
            ]
            joint = block.joint
        hidden = current.rounded("hidden", batch.shape.wanted, width)
        if len(hidden):
            join(stream, results, joint, self.gains, hidden, batch.wanted)
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """In memory of their own, which outlasts the pass. So this is in no graph."""
        out = hidden.new_empty((len(hidden), self.head[0].outputs), dtype=torch.float32)
        if len(hidden):
            tile = product.tile_for(len(hidden), self.tiles)
            product.multiply(out, self.head, hidden, tile, ending=Ending(cap=self.cap))
        return out

    @staticmethod
    def _own_inputs(current: Pass, own: LayerInputs) -> torch.Tensor:
        inputs = current.scratch("layer inputs", current.far.shape.rows, own.table.width)
        product.look_up(inputs, own.table, current.far.tokens, 1.0)
        projected = current.multiply("projected", own.projection, current.normed[0])
        each = inputs.view(-1, own.width)
        join(each, [projected], own.joint, None, current.rounded("unread", *each.shape))
        return inputs
