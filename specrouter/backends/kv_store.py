"""The memory of KV pages, for a model that runs on torch or on Triton."""

import torch

from specrouter.backends.batch import Batch
from specrouter.models.executor import PAGE_SIZE, Capacity
from specrouter.models.parts.part import RecurrentState


class KvStore:
    """Each layer is [head][slot][key, then value], made when it is first asked for."""

    def __init__(self, pages: int) -> None:
        self.spare = pages * PAGE_SIZE  # A slot past the pages, for padding to write to.
        self.layers: dict[int, torch.Tensor] = {}

    def layer(self, index: int, heads: int, size: int, like: torch.Tensor) -> torch.Tensor:
        if index not in self.layers:
            self.layers[index] = like.new_empty((heads, self.spare + 1, size))
        return self.layers[index]

    def write(
        self, layer: int, batch: Batch, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """Stores [head][row][dim], and returns the whole layer."""
        both = torch.cat([keys, values], dim=-1)
        stored = self.layer(layer, len(both), both.shape[-1], both)
        stored[:, batch.slots] = both
        if batch.shape.copies:
            stored[:, batch.copies] = stored[:, batch.copied]
        return stored


class KvMemory:
    """A model's, which the drafters made from it share."""

    def __init__(self, capacity: Capacity) -> None:
        self.global_ = KvStore(capacity.pages)
        self.local = KvStore(capacity.local)
        self._count = capacity.states
        self._states: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def spares(self, local: bool) -> list[int]:
        """As `Form` has them."""
        return [self.global_.spare, *[self.local.spare] * local]

    def states(
        self, layer: int, shape: RecurrentState, like: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A recurrent layer's matrices and tails, each [state][...]."""
        if layer not in self._states:
            matrices = like.new_empty((self._count, *shape.matrices), dtype=torch.float32)
            self._states[layer] = matrices, like.new_empty((self._count, *shape.tail))
        return self._states[layer]
