"""A checkpoint's weights, packed on the device as they are first asked for.

Kernels trust their shapes, so every tensor's is checked here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch

from specrouter.backends.triton.gguf_blocks import read_levels
from specrouter.backends.triton.matrix import Matrix, Planes, Stack, planes_of, quantise
from specrouter.models.sources.source import BLOCKS, FLOATS, Source

_BITS = {"none": 0, "int8": 8, "int6": 6, "int4": 4}
_CHUNK = 1 << 24  # Weights packed at a time, which takes about 400 MB.


@dataclass
class Weights:
    source: Source
    quantization: str
    dtype: torch.dtype
    device: torch.device
    # A drafter that is made from the model starts with these, and so shares what stays the same.
    packed: dict[object, Matrix] = field(default_factory=dict)

    def stack(
        self, modules: Sequence[str], outputs: int, width: int, starts: Sequence[str] = ("",)
    ) -> Stack:
        """Their outputs, side by side. Experts have the same modules after each of `starts`."""
        alike = groupby(modules, lambda name: self.source.tensor(f"{starts[0]}{name}.weight").dtype)
        groups = [list(group) for _, group in alike]
        stack = [self._matrix(own, starts, width, _BITS[self.quantization]) for own in groups]
        _expect(modules[0], sum(matrix.outputs for matrix in stack), outputs)
        return stack

    def whole(self, module: str, outputs: int, width: int) -> Matrix:
        """As the file has it: a table of which a pass reads a few rows, or a router."""
        matrix = self._matrix([module], [""], width, 0)
        _expect(module, matrix.outputs, outputs)
        return matrix

    def floats(self, name: str, size: int) -> np.ndarray:
        values = self.source.floats(name).ravel()
        _expect(name, len(values), size)
        return values

    def place(self, values: object) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values, np.float32), device=self.device)

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.source.tensors

    def _matrix(self, group: list[str], starts: Sequence[str], width: int, bits: int) -> Matrix:
        modules = tuple(start + name for start in starts for name in group)
        if (modules, bits) not in self.packed:
            tensors = [self.source.tensor(f"{module}.weight") for module in modules]
            for index, (module, tensor) in enumerate(zip(modules, tensors, strict=True)):
                like = tensors[index % len(group)]  # The first expert's.
                _expect(module, (tensor.dtype, tensor.shape), (like.dtype, [like.shape[0], width]))
            sizes = [tensor.shape[0] for tensor in tensors]
            planes, held = _joined(self._chunks(modules, width, bits), sum(sizes))
            outputs, bias = sum(sizes[: len(group)]), self._bias(modules, sizes)
            self.packed[modules, bits] = Matrix(planes, bias, outputs, width, held)
        return self.packed[modules, bits]

    def _bias(self, modules: Sequence[str], sizes: list[int]) -> torch.Tensor | None:
        biases = [f"{module}.bias" for module in modules]
        if self.source.tensors.keys().isdisjoint(biases):
            return None
        return self.place(np.concatenate(list(map(self.floats, biases, sizes))))

    def _chunks(
        self, modules: Sequence[str], width: int, bits: int
    ) -> Iterator[tuple[Planes, int]]:
        """Runs of rows, each with the bits of its levels."""
        for name in (f"{module}.weight" for module in modules):
            stored, rows = self.source.tensor(name).dtype, self.source.rows(name)
            for first in range(0, len(rows), step := max(1, _CHUNK // width)):
                raw = torch.tensor(rows[first : first + step], device=self.device)
                if stored in BLOCKS:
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


def _expect(name: str, found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"{name} has the size {found}, and by the config should have {expected}")
