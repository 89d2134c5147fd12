"""A checkpoint's weights, packed on the device as they are first asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby

import numpy as np
import torch

from specrouter.backends.triton.gguf_blocks import read_levels
from specrouter.backends.triton.matrix import Matrix, Planes, Stack, planes_of, quantise
from specrouter.backends.triton.support import PACKED_BITS
from specrouter.models.executor import Array
from specrouter.models.sources.source import FLOATS, Source

_BITS = {"none": 0, "int8": 8, "int6": 6, "int4": 4}
_CHUNK = 1 << 24  # Weights packed at a time, which takes about 400 MB.


@dataclass
class Weights:
    source: Source
    quantization: str
    dtype: torch.dtype
    device: torch.device
    # A drafter that is made from the model starts with these, and so shares what stays the same.
    packed: dict[tuple[tuple[str, ...], int], Matrix] = field(default_factory=dict)

    def stack(self, *experts: Sequence[str]) -> Stack:
        """Some modules' outputs, side by side. With several experts, each names its modules."""
        modules = zip(*experts, strict=True)  # Each has that module of every expert.
        alike = groupby(modules, lambda names: self.source.tensor(f"{names[0]}.weight").dtype)
        bits = _BITS[self.quantization]
        return [self._matrix(list(zip(*group, strict=True)), bits) for _, group in alike]

    def whole(self, module: str) -> Matrix:
        """As the file has it: a table of which a pass reads a few rows, or a router."""
        return self._matrix([[module]], 0)

    def rounded(self, module: str, rows: Array) -> Array:
        """Rows of a module's matrix, in float32 on the host, as `stack` has quantised them."""
        bits = _BITS[self.quantization]
        if not bits or not any(module in modules and b == bits for modules, b in self.packed):
            return rows
        return quantise(self.place(rows), bits).widened().cpu().numpy()

    def place(self, values: object) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values, np.float32), device=self.device)

    def _matrix(self, experts: Sequence[Sequence[str]], bits: int) -> Matrix:
        modules, each = tuple(chain(*experts)), len(experts[0])
        if (modules, bits) not in self.packed:
            tensors = [self.source.tensor(f"{module}.weight") for module in modules]
            forms = [(tensor.dtype, tensor.shape) for tensor in tensors]
            if forms != forms[:each] * len(experts):
                raise ValueError("a layer's experts differ in their shapes or types")
            sizes, width = [tensor.shape[0] for tensor in tensors], tensors[0].shape[1]
            planes, held = _joined(self._chunks(modules, width, bits), sum(sizes))
            outputs, bias = sum(sizes[:each]), self._bias(modules)
            self.packed[modules, bits] = Matrix(planes, bias, outputs, width, held)
        return self.packed[modules, bits]

    def _bias(self, modules: Sequence[str]) -> torch.Tensor | None:
        biases = [f"{module}.bias" for module in modules]
        if self.source.tensors.keys().isdisjoint(biases):
            return None
        return self.place(np.concatenate(list(map(self.source.floats, biases))))

    def _chunks(
        self, modules: Sequence[str], width: int, bits: int
    ) -> Iterator[tuple[Planes, int]]:
        """Runs of rows, each with the bits of its levels."""
        for name in (f"{module}.weight" for module in modules):
            stored = self.source.tensor(name).dtype
            rows = self.source.rows(name, {*FLOATS, *PACKED_BITS})
            for first in range(0, len(rows), step := max(1, _CHUNK // width)):
                raw = torch.tensor(rows[first : first + step], device=self.device)
                if stored in PACKED_BITS:
                    levels = read_levels(stored, raw)
                    levels = quantise(levels.widened(), bits) if bits else levels
                else:  # The source widens any other type to float32.
                    whole = raw.view(getattr(torch, FLOATS.get(stored, "float32")))
                    if not bits:
                        yield Planes(whole.to(self.dtype)), 0
                        continue
                    levels = quantise(whole, bits)
                yield planes_of(levels), levels.bits


def _joined(chunks: Iterator[tuple[Planes, int]], rows: int) -> tuple[Planes, int]:
    """Never holds a second copy: all of a layer's experts may be gigabytes."""
    whole, end = list[torch.Tensor | None](), 0
    for planes, bits in chunks:  # noqa: B007 (all have the same)
        whole = whole or [p if p is None else p.new_empty((rows, p.shape[1])) for p in planes]
        first, end = end, end + len(planes.low)
        for into, plane in zip(whole, planes, strict=True):
            if into is not None and plane is not None:
                into[first:end] = plane
    return Planes._make(whole), bits
