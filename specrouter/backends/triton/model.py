"""One forward pass, as the kernels that it launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from specrouter.backends.batch import Batch
from specrouter.backends.kv_store import KvMemory
from specrouter.backends.triton.kernels import product
from specrouter.backends.triton.kernels.product import PLAIN, Ending
from specrouter.backends.triton.kernels.stream import Joint, join
from specrouter.backends.triton.launch import Scratch
from specrouter.backends.triton.matrix import Matrix, Stack
from specrouter.backends.triton.weights import Weights
from specrouter.models.parts.tensors import Vector

_MOST_NORMS = 3  # Of one block's input: an MLP's, the experts' beside it, and their router's.


@dataclass
class Pass:
    global_: Batch
    local: Batch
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


class Site(NamedTuple):
    """The block in which a part is being built."""

    weights: Weights
    memory: KvMemory
    layer: int
    norms: list[Vector]  # Those of the block's input so far.

    @property
    def like(self) -> torch.Tensor:
        """An empty tensor with the model's dtype and device."""
        return torch.empty(0, dtype=self.weights.dtype, device=self.weights.device)

    def norm(self, gains: Vector) -> int:
        """Where `Pass.normed` will have the block's input under these gains."""
        for index, known in enumerate(self.norms):
            if np.array_equal(known, gains):
                return index
        self.norms.append(gains)
        return len(self.norms) - 1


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
            current.layer_inputs = self._inputs_of_layers(current, self.layer_inputs)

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
    def _inputs_of_layers(current: Pass, tables: LayerInputs) -> torch.Tensor:
        inputs = current.scratch("layer inputs", current.global_.shape.rows, tables.table.width)
        product.look_up(inputs, tables.table, current.global_.tokens, 1.0)
        projected = current.multiply("projected", tables.projection, current.normed[0])
        each = inputs.view(-1, tables.width)
        join(each, [projected], tables.joint, None, current.rounded("unread", *each.shape))
        return inputs
