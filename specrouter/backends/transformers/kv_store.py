"""The memory of a torch model's KV pages."""

import torch

from specrouter.backends.transformers.batch import Batch
from specrouter.models.executor import PAGE_SIZE, Capacity


class KvStore:
    """Each layer is [head][slot][key, then value], made when its first pass shows the shape."""

    def __init__(self, pages: int) -> None:
        self.spare = pages * PAGE_SIZE  # A slot past the pages, for padding to write to.
        self.layers: dict[int, torch.Tensor] = {}

    def write(
        self, layer: int, batch: Batch, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """Stores [head][row][dim], and returns the whole layer."""
        both = torch.cat([keys, values], dim=-1)
        if layer not in self.layers:
            self.layers[layer] = both.new_empty((len(both), self.spare + 1, both.shape[-1]))
        stored = self.layers[layer]
        stored[:, batch.slots] = both
        if batch.shape.copies:
            stored[:, batch.copies] = stored[:, batch.copied]
        return stored


class KvMemory:
    """A model's, which the drafters made from it share."""

    def __init__(self, capacity: Capacity) -> None:
        self.far = KvStore(capacity.pages)
        self.near = KvStore(capacity.near)
        self._count = capacity.states
        self._states: dict[int, tuple[torch.Tensor, ...]] = {}

    def states(self, layer: int, *like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """For each part of a recurrent layer's state: [state][that part]."""
        if layer not in self._states:
            self._states[layer] = tuple(one.new_empty((self._count, *one.shape)) for one in like)
        return self._states[layer]
