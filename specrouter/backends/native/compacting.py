"""Chooses which of a model's tensors stay in the file's own blocks, when memory is short.

Repacked for the kernels, the smallest types take up to twice the room. A compact tensor is repacked
each time that it is read, which gives the same bits and takes several times as long.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace

from specrouter.models.placement import Placement

_LEAST_GROWTH = 1.05  # A type that grows less than this is compact only if nothing else will do.


def compacted(placement: Placement, wished: float, needed: float) -> Placement:
    """Frees `needed` bytes if it can, and up to `wished` with the types that grow much.

    Those go first that free the most for each weight that a token reads.
    """
    source, packed = placement.source, placement.packed_bits
    groups = defaultdict[tuple[str, bool, str], list[str]](list)  # Their tensors must be alike.
    for name, tensor in source.tensors.items():
        if len(tensor.shape) == 2 and packed.get(tensor.dtype, 0) > tensor.bits > 0:
            layer = re.match(r"model\.layers\.\d+", name)
            groups[layer[0] if layer else name, ".experts." in name, tensor.dtype].append(name)

    def growth(names: list[str]) -> float:
        return packed[source.tensors[names[0]].dtype] / source.tensors[names[0]].bits

    def share_read(name: str) -> float:
        shape = source.architecture
        if ".embed_tokens_per_layer." in name or (".embed_tokens." in name and not shape.tied):
            return 0
        return shape.expert_share if ".experts." in name else 1

    chosen, freed = list[str](), 0.0
    for names in sorted(groups.values(), key=lambda g: share_read(g[0]) / (growth(g) - 1)):
        if freed < (wished if growth(names) >= _LEAST_GROWTH else needed):
            tensors = [source.tensors[name] for name in names]
            freed += sum(math.prod(t.shape) * (packed[t.dtype] - t.bits) / 8 for t in tensors)
            chosen += names
    return replace(placement, compact=frozenset(chosen))
